//! A small transformer over bytes, with seeded random weights. It attends over the paged cache.

use std::array::from_fn;

use fastrand::Rng;

use crate::cache::Sequence;

pub const LAYERS: usize = 2;
pub const HEADS: usize = 2;
pub const HEAD_DIM: usize = 12;
pub const WIDTH: usize = HEADS * HEAD_DIM;

/// Tokens are ASCII.
const VOCABULARY: usize = 128;

type Vector = [f32; WIDTH];
type Matrix = [Vector; WIDTH];

struct Layer {
    query: Matrix,
    key: Matrix,
    value: Matrix,
    output: Matrix,
    mix: Matrix,
}

pub struct Model {
    embedding: [Vector; VOCABULARY],
    layers: [Layer; LAYERS],
    letters: [Vector; 26],
}

fn random<const ROWS: usize>(rng: &mut Rng) -> [Vector; ROWS] {
    from_fn(|_| from_fn(|_| rng.f32() - 0.5))
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn project(matrix: &Matrix, x: &Vector) -> Vector {
    from_fn(|row| dot(&matrix[row], x))
}

fn add_and_normalise(x: &Vector, y: &Vector) -> Vector {
    let sum: Vector = from_fn(|at| x[at] + y[at]);
    let scale = (dot(&sum, &sum) / WIDTH as f32).sqrt();
    sum.map(|value| value / scale)
}

fn attend(query: &Vector, sequence: &Sequence, layer: usize) -> Vector {
    let (mut sums, mut weights) = ([0.0; WIDTH], [0.0; HEADS]);
    for token in 0..sequence.tokens {
        let [key, value] = &sequence.entry(token)[layer];
        for (head, total) in weights.iter_mut().enumerate() {
            let part = head * HEAD_DIM..(head + 1) * HEAD_DIM;
            let score = dot(&query[part.clone()], &key[part.clone()]);
            let weight = (score / (HEAD_DIM as f32).sqrt()).exp();
            *total += weight;
            part.for_each(|at| sums[at] += weight * value[at]);
        }
    }
    from_fn(|at| sums[at] / weights[at / HEAD_DIM])
}

impl Model {
    pub fn new() -> Self {
        let rng = &mut Rng::with_seed(1);
        let layers = from_fn(|_| {
            let [query, key, value, output, mix] = from_fn(|_| random(rng));
            Layer { query, key, value, output, mix }
        });
        Self { embedding: random(rng), layers, letters: random(rng) }
    }

    /// Appends a token to the sequence, and returns the likeliest letter to follow it.
    fn step(&self, sequence: &mut Sequence, token: u8) -> u8 {
        let position = sequence.tokens;
        sequence.tokens += 1;
        let wave = from_fn(|at| (position as f32 * (at + 1) as f32).sin() / 4.0);
        let mut x = add_and_normalise(&self.embedding[usize::from(token) % VOCABULARY], &wave);
        for (index, layer) in self.layers.iter().enumerate() {
            sequence.entry_mut(position)[index] =
                [&layer.key, &layer.value].map(|w| project(w, &x));
            let attended = attend(&project(&layer.query, &x), sequence, index);
            x = add_and_normalise(&x, &project(&layer.output, &attended));
            x = add_and_normalise(&x, &project(&layer.mix, &x).map(f32::tanh));
        }
        let logits = (b'a'..).zip(self.letters.iter().map(|letter| dot(letter, &x)));
        logits.max_by(|a, b| a.1.total_cmp(&b.1)).expect("there are letters").0
    }

    /// Reads `input`, and says `count` tokens. The last of them is not in the cache yet.
    pub async fn generate(&self, sequence: &mut Sequence, input: &[u8], count: usize) -> Vec<u8> {
        let (mut tokens, mut next) = (input.to_vec(), 0);
        while tokens.len() < input.len() + count {
            let likeliest = self.step(sequence, tokens[next]);
            next += 1;
            if next == tokens.len() {
                tokens.push(likeliest);
            }
            // Other requests take their turns here, and this one may be aborted.
            tokio::task::yield_now().await;
        }
        tokens.split_off(input.len())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cache::Cache;

    /// Otherwise equal answers would say nothing about a transfer.
    #[tokio::test]
    async fn the_answer_depends_on_every_block_of_the_prompt() {
        let (model, cache, prompt) = (Model::new(), Cache::new(8, 8), [b'q'; 32]);
        let answer = async |wiped: std::ops::Range<usize>| {
            let mut sequence = Sequence::new(&cache);
            sequence.reserve(64).await;
            let first = model.generate(&mut sequence, &prompt, 1).await;
            wiped.for_each(|token| *sequence.entry_mut(token) = Default::default());
            model.generate(&mut sequence, &first, 24).await
        };
        let right = answer(0..0).await;
        assert_eq!(answer(0..0).await, right);
        for first in [0, 8, 16, 24] {
            assert_ne!(answer(first..first + 8).await, right);
        }
    }
}
