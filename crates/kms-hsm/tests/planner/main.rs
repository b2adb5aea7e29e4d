//! Tests of the real `plan`, on a simulated cluster. The scenarios' target `model` has the exhaustive searches.

#![cfg(test)]

mod cases;
mod disturbances;
mod encodings;
mod fixtures;
mod retirement;
mod sim;
