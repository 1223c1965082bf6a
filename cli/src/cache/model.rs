//! The geometries that `--model` names.

use std::fmt;

use clap::ValueEnum;
use kvferry::{Element, Geometry, Lifetime, Role, Tensor};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, ValueEnum, Serialize, Deserialize)]
pub enum Model {
    Tiny,
    TinyMla,
    TinyHybrid,
    #[value(name = "llama-3-8b")]
    Llama8b,
    #[value(name = "llama-3-70b")]
    Llama70b,
    DeepseekV3,
}

impl Model {
    pub fn geometry(self) -> Geometry {
        match self {
            Self::Tiny => Geometry::attention(4, 4, 128, Element::F32),
            Self::TinyMla => Geometry::mla(4, 128, Element::F32),
            Self::TinyHybrid => (0..6).flat_map(hybrid_layer).collect(),
            Self::Llama8b => Geometry::attention(32, 8, 128, Element::Bf16),
            Self::Llama70b => Geometry::attention(80, 8, 128, Element::Bf16),
            Self::DeepseekV3 => Geometry::mla(61, 576, Element::Bf16),
        }
    }
}

/// By turns: FP8 attention with scales, a sliding window with sinks, and recurrent state.
fn hybrid_layer(layer: u32) -> Vec<Tensor> {
    let tensor = |role, element, heads, size| Tensor::new(layer, role, element, heads, size);
    let window = Lifetime::Window { tokens: 40, sinks: 4 };
    match layer % 3 {
        0 => vec![
            tensor(Role::Key, Element::F8E4M3, 4, 64),
            tensor(Role::Value, Element::F8E4M3, 4, 64),
            tensor(Role::KeyScale, Element::F32, 4, 1),
            tensor(Role::ValueScale, Element::F32, 4, 1),
        ],
        1 => vec![
            tensor(Role::Key, Element::Bf16, 2, 64).with_lifetime(window),
            tensor(Role::Value, Element::Bf16, 2, 64).with_lifetime(window),
        ],
        _ => vec![
            tensor(Role::State(0), Element::Bf16, 8, 48).with_lifetime(Lifetime::Recurrent),
            tensor(Role::State(1), Element::F32, 8, 256).with_lifetime(Lifetime::Recurrent),
        ],
    }
}

impl fmt::Display for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}
