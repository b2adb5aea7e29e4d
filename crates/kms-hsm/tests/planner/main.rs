//! Tests of the real `plan`: named cases, and a search of every interleaving of a small cluster.

#![cfg(test)]

mod cases;
mod fixtures;
mod model;
mod sim;
