//! A layer, plain or compressed, never causes a panic or an endless walk.

#![no_main]

use std::sync::Arc;

use pcr_store::{
    boot::chain::Chain,
    registry::{discover::discover, layer::Layer, tree::Tree},
};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(layer) = Layer::scan(bytes).map(Arc::new) else { return };
    let _ = discover(&Tree::Layers(vec![layer.clone(), layer]), Chain::Auto);
});
