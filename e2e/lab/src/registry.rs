//! An image registry on loopback.
