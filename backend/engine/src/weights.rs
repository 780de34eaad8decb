//! A checkpoint's tensors, on a device.

use shared::geometry::Geometry;

use crate::{
    Result,
    checkpoint::{Config, EMBEDDING, Precision, Tensors},
    kernels::{Kernels, Norm},
};

pub struct Weights<K: Kernels> {
    pub embedding: K::Matrix,
    pub layers: Vec<Layer<K>>,
    pub final_norm: Norm<K>,
    /// None if it is tied to the embedding.
    pub head: Option<K::Matrix>,
}

pub struct Layer<K: Kernels> {
    pub attn_in_norm: Norm<K>,
    pub qkv: K::Matrix,
    pub o: K::Matrix,
    pub attn_out_norm: Option<Norm<K>>,
    pub mlp_in_norm: Norm<K>,
    pub gate_up: K::Matrix,
    pub down: K::Matrix,
    pub mlp_out_norm: Option<Norm<K>>,
}

/// What stays on the host, for the planner.
pub struct Constants {
    /// RoPE's radians per position.
    pub frequencies: Vec<f32>,
    /// Ouro's, as a weight and a bias. A tap on it is a projection like any other.
    pub exit_gate: (Vec<f32>, f32),
}

/// Loads every tensor.
pub fn load<K: Kernels>(
    kernels: &K,
    config: &Config,
    tensors: Tensors,
    precision: Precision,
) -> Result<(Weights<K>, Constants)> {
    let model = &config.geometry;
    let mut loader = Loader { kernels, config, tensors, precision };
    let untied = !config.tied_head;
    let weights = Weights {
        embedding: loader.matrix(&[(EMBEDDING, model.vocab)], model.hidden)?,
        head: untied
            .then(|| loader.matrix(&[("lm_head.weight", model.vocab)], model.hidden))
            .transpose()?,
        layers: (0..model.layers).map(|index| loader.layer(index)).collect::<Result<_>>()?,
        final_norm: loader.norm("model.norm.weight")?,
    };
    let mut exit_gate = (Vec::new(), 0.0);
    if model.is_ouro() {
        exit_gate.0 = loader.vector("model.early_exit_gate.weight", &[1, model.hidden])?;
        exit_gate.1 = loader.vector("model.early_exit_gate.bias", &[1])?[0];
    }
    loader.tensors.finish()?;
    Ok((weights, Constants { frequencies: config.frequencies.clone(), exit_gate }))
}

struct Loader<'a, K: Kernels> {
    kernels: &'a K,
    config: &'a Config,
    tensors: Tensors,
    precision: Precision,
}

impl<K: Kernels> Loader<'_, K> {
    fn layer(&mut self, index: usize) -> Result<Layer<K>> {
        let model = &self.config.geometry;
        let &Geometry { hidden, intermediate, head_dim, .. } = model;
        let (q, kv, sandwich) =
            (model.heads * head_dim, model.kv_heads * head_dim, model.is_ouro());
        let name = |part: &str| format!("model.layers.{index}.{part}.weight");
        let attn = |part: &str| name(&format!("self_attn.{part}_proj"));
        let mlp = |part: &str| name(&format!("mlp.{part}_proj"));
        Ok(Layer {
            attn_in_norm: self.norm(&name("input_layernorm"))?,
            qkv: self.matrix(&[(&attn("q"), q), (&attn("k"), kv), (&attn("v"), kv)], hidden)?,
            o: self.matrix(&[(&attn("o"), hidden)], q)?,
            attn_out_norm: sandwich.then(|| self.norm(&name("input_layernorm_2"))).transpose()?,
            mlp_in_norm: self.norm(&name("post_attention_layernorm"))?,
            gate_up: self
                .matrix(&[(&mlp("gate"), intermediate), (&mlp("up"), intermediate)], hidden)?,
            down: self.matrix(&[(&mlp("down"), hidden)], intermediate)?,
            mlp_out_norm: sandwich
                .then(|| self.norm(&name("post_attention_layernorm_2")))
                .transpose()?,
        })
    }

    /// Stacks tensors, given by name and number of outputs, so that one matmul serves them all.
    fn matrix(&mut self, parts: &[(&str, usize)], inputs: usize) -> Result<K::Matrix> {
        let parts =
            parts.iter().map(|&(name, outputs)| self.tensors.take(name, &[outputs, inputs]));
        let parts = parts.collect::<Result<Vec<_>>>()?;
        Ok(self.kernels.matrix(&parts, inputs, self.precision))
    }

    fn norm(&mut self, name: &str) -> Result<Norm<K>> {
        let hidden = self.config.geometry.hidden;
        let mut weight = self.kernels.buffer(1, hidden);
        self.kernels.write(&mut weight, &self.vector(name, &[hidden])?);
        Ok(Norm { weight, eps: self.config.eps })
    }

    fn vector(&mut self, name: &str, shape: &[usize]) -> Result<Vec<f32>> {
        let tensor = self.tensors.take(name, shape)?;
        Ok((0..tensor.len()).map(|index| tensor.get(index)).collect())
    }
}
