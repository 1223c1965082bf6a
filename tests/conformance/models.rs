//! A small model of each kind of cache.

use kvferry::Element::{Bf16, F4, F8E4M3, F32, U8};
use kvferry::{Element, Geometry, Lifetime, Role, Tensor};

pub fn small() -> Geometry {
    Geometry::attention(4, 4, 16, Bf16)
}

/// 16 KiB for each token.
pub fn wide() -> Geometry {
    Geometry::attention(4, 2, 512, Bf16)
}

fn key_and_value(layer: u32, element: Element, heads: u32, head_dim: u32) -> [Tensor; 2] {
    [Role::Key, Role::Value].map(|role| Tensor::new(layer, role, element, heads, head_dim))
}

/// Gives the layers these lifetimes in turn.
pub fn with_lifetimes(model: &Geometry, lifetimes: &[Lifetime]) -> Geometry {
    let lifetime = |tensor: &Tensor| lifetimes[tensor.layer as usize % lifetimes.len()];
    model.tensors().iter().map(|tensor| tensor.clone().with_lifetime(lifetime(tensor))).collect()
}

pub fn windowed() -> Geometry {
    let window = |tokens, sinks| Lifetime::Window { tokens, sinks };
    with_lifetimes(&small(), &[window(24, 0), Lifetime::Full, window(10, 3)])
}

/// The first two layers have no indexer.
pub fn sparse_mla() -> Geometry {
    Geometry::mla(4, 72, Bf16)
        .with((2..4).map(|layer| Tensor::new(layer, Role::Indexer, U8, 1, 132)))
}

/// Values in `element`, with one scale of a byte for each 16 of them.
pub fn quantised(element: Element) -> Geometry {
    let scales = |layer| {
        [Role::KeyScale, Role::ValueScale].map(|role| Tensor::new(layer, role, F8E4M3, 4, 3))
    };
    Geometry::attention(3, 4, 48, element).with((0..3).flat_map(scales))
}

/// The SSM state, and then the x, B and C sections of the convolution's, of which B and C have
/// fewer groups than some teams have ranks.
fn mamba_layer(layer: u32) -> [Tensor; 4] {
    [(0, F32, 12, 64), (1, Bf16, 12, 12), (2, Bf16, 2, 48), (3, Bf16, 2, 48)].map(
        |(section, element, heads, size)| {
            Tensor::new(layer, Role::State(section), element, heads, size)
                .with_lifetime(Lifetime::Recurrent)
        },
    )
}

pub fn hybrid_mamba() -> Geometry {
    [0, 1, 3].into_iter().flat_map(mamba_layer).chain(key_and_value(2, Bf16, 4, 16)).collect()
}

pub fn varying_heads() -> Geometry {
    let layers = [(0, 8, 8), (1, 1, 32), (2, 3, 16), (3, 4, 24)].into_iter();
    layers.flat_map(|(layer, heads, size)| key_and_value(layer, Bf16, heads, size)).collect()
}

/// The layers of all the models above, one after another.
pub fn everything() -> Geometry {
    let models = [windowed(), sparse_mla(), quantised(F4), hybrid_mamba(), varying_heads()];
    models.iter().fold(Geometry::default(), |all, model| {
        let first = all.layers();
        all.with(model.tensors().iter().cloned().map(|mut tensor| {
            tensor.layer += first;
            tensor
        }))
    })
}
