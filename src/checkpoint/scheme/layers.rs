//! The settings of ModelOpt, compressed-tensors and block FP8: which minifloat formats they declare, and for which
//! layers. They decide what is refused, and sizes before a download. At load, a layer's own tensors tell its format.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail, ensure};
use regex::Regex;
use serde::Deserialize;
use serde_json::Value;

use super::{Settings, parse, unsupported};
use crate::checkpoint::{Minifloat, Scaling};

const BLOCK: [usize; 2] = [Scaling::BLOCK; 2];

#[derive(Debug)]
pub struct Layers {
    /// The smallest first.
    pub formats: BTreeSet<Minifloat>,
    /// Those whose inputs are declared as FP8 with no stored scale.
    pub dynamic: BTreeSet<Minifloat>,
    /// The first rule that matches a module holds, and None leaves it unquantised. There may be thousands of names.
    names: BTreeMap<String, Option<Minifloat>>,
    patterns: Vec<(Regex, Option<Minifloat>)>,
}

impl Layers {
    pub fn of_modelopt(settings: &Settings) -> Result<Self> {
        #[derive(Deserialize)]
        struct Fields {
            #[serde(flatten)]
            whole: Algorithm,
            quantized_layers: Option<BTreeMap<String, Algorithm>>,
            ignore: Option<Vec<String>>,
            exclude_modules: Option<Vec<String>>,
        }
        let Fields { whole, quantized_layers, ignore, exclude_modules } = parse(settings)?;
        let layers = match whole.quant_algo.as_deref() {
            Some("MIXED_PRECISION") => quantized_layers.unwrap_or_default(),
            _ => [("*".to_owned(), whole)].into(),
        };
        let by_token = layers.values().any(|it| it.quant_algo.as_deref() == Some("FP8_PER_CHANNEL_PER_TOKEN"));
        let dynamic = by_token.then_some(Minifloat::Fp8).into_iter().collect();
        let targets = layers.into_iter().map(|(module, algorithm)| Ok((vec![module], algorithm.format()?)));
        Ok(Self { dynamic, ..Self::new(ignore.or(exclude_modules), targets.collect::<Result<_>>()?)? })
    }

    pub fn of_compressed_tensors(settings: &Settings) -> Result<Self> {
        #[derive(Deserialize)]
        struct Fields {
            format: String,
            config_groups: Option<BTreeMap<String, Group>>,
            ignore: Option<Vec<String>>,
            sparsity_config: Option<Settings>,
            transform_config: Option<Settings>,
        }
        let Fields { format, config_groups, ignore, sparsity_config, transform_config } = parse(settings)?;
        check_storage(&format)?;
        let sparsity = sparsity_config.and_then(|mut sparsity| sparsity.remove("format"));
        ensure!(sparsity.is_none_or(|format| format == "dense"), unsupported("compressed-tensors sparse"));
        ensure!(transform_config.is_none_or(|all| all.is_empty()), unsupported("compressed-tensors transformed"));
        let (mut targets, mut dynamic) = (Vec::new(), BTreeSet::new());
        for Group { targets: modules, weights, input_activations, format } in
            config_groups.unwrap_or_default().into_values()
        {
            format.as_deref().map(check_storage).transpose()?;
            let format = weights.map(Quantization::format).transpose()?;
            let inputs = &input_activations;
            dynamic.extend(
                format.filter(|_| inputs["type"] == "float" && inputs["num_bits"] == 8 && inputs["dynamic"] == true),
            );
            targets.extend(format.map(|format| (modules, format)));
        }
        Ok(Self { dynamic, ..Self::new(ignore, targets)? })
    }

    /// The layout of DeepSeek's checkpoints, and of Qwen's in FP8.
    pub fn of_block_fp8(settings: &Settings) -> Result<Self> {
        #[derive(Deserialize)]
        struct Fields {
            weight_block_size: Option<Vec<usize>>,
            fmt: Option<String>,
            modules_to_not_convert: Option<Vec<String>>,
        }
        let Fields { weight_block_size, fmt, modules_to_not_convert } = parse(settings)?;
        let Some(block) = weight_block_size else { bail!(unsupported("blockless \"fp8\"")) };
        ensure!(block == BLOCK, unsupported(&format!("{block:?}-block FP8")));
        if let Some(other) = fmt.filter(|fmt| fmt != "e4m3") {
            bail!(unsupported(&format!("FP8 {other:?}")));
        }
        let layers = Self::new(modules_to_not_convert, vec![(Vec::new(), Minifloat::BlockFp8)])?;
        Ok(Self { dynamic: layers.formats.clone(), ..layers })
    }

    /// Before its tensors are seen, a module may go by another name than its producer's. One that no rule names
    /// therefore gets the smallest format, so that no model is refused for memory that it would not take.
    pub fn format(&self, module: &str) -> Option<Minifloat> {
        // These producers pack only projections.
        if module.contains("embed") {
            return None;
        }
        self.rule(module).unwrap_or(self.formats.first().copied())
    }

    fn rule(&self, module: &str) -> Option<Option<Minifloat>> {
        let matched = || self.patterns.iter().find(|(pattern, _)| pattern.is_match(module)).map(|&(_, format)| format);
        self.names.get(within_model(module)).copied().or_else(matched)
    }

    fn new(ignored: Option<Vec<String>>, targets: Vec<(Vec<String>, Minifloat)>) -> Result<Self> {
        let formats: BTreeSet<_> = targets.iter().map(|&(_, format)| format).collect();
        ensure!(!formats.is_empty(), "the quantization settings name no quantised weights");
        let packed = targets.into_iter().map(|(modules, format)| (modules, Some(format)));
        let lists = std::iter::once((ignored.unwrap_or_default(), None)).chain(packed);
        let mut layers = Self { formats, dynamic: BTreeSet::new(), names: BTreeMap::new(), patterns: Vec::new() };
        for (text, format) in lists.flat_map(|(modules, format)| modules.into_iter().map(move |it| (it, format))) {
            match pattern(&text) {
                Some(pattern) => layers.patterns.push((pattern, format)),
                None if layers.rule(&text).is_none() => _ = layers.names.insert(within_model(&text).to_owned(), format),
                None => {}
            }
        }
        Ok(layers)
    }
}

/// Some configs name a model's layers without the `language_model` that they lie in.
fn within_model(module: &str) -> &str {
    ["model.language_model.", "model."].into_iter().find_map(|parent| module.strip_prefix(parent)).unwrap_or(module)
}

/// compressed-tensors marks a regular expression with `re:`, and ModelOpt has `*` for any text. One that only Python can
/// read counts as a name, which costs an estimate some accuracy.
fn pattern(text: &str) -> Option<Regex> {
    let pattern = match text.strip_prefix("re:") {
        Some(pattern) => format!("^(?:{pattern})"),
        None if text.contains('*') => format!("^{}$", regex::escape(text).replace(r"\*", ".*")),
        None => return None,
    };
    Regex::new(&pattern).ok()
}

/// ModelOpt's, for a checkpoint or for one layer.
#[derive(Deserialize)]
struct Algorithm {
    quant_algo: Option<String>,
    group_size: Option<i64>,
}

impl Algorithm {
    fn format(self) -> Result<Minifloat> {
        let name = self.quant_algo.ok_or_else(|| unsupported("these ModelOpt").context("there is no quant_algo"))?;
        Ok(match (name.as_str(), self.group_size) {
            ("NVFP4" | "W4A16_NVFP4", None | Some(16)) => Minifloat::Nvfp4,
            ("NVFP4" | "W4A16_NVFP4", Some(group)) => bail!(unsupported(&format!("group-{group} NVFP4"))),
            ("FP8" | "FP8_PER_CHANNEL_PER_TOKEN", _) => Minifloat::Fp8,
            ("FP8_PB_WO", _) => Minifloat::BlockFp8,
            ("MXFP8", _) => Minifloat::Mxfp8,
            _ => bail!(unsupported(&format!("ModelOpt {name:?}"))),
        })
    }
}

/// One of compressed-tensors' `config_groups`.
#[derive(Deserialize)]
struct Group {
    #[serde(default)]
    targets: Vec<String>,
    weights: Option<Quantization>,
    #[serde(default)]
    input_activations: Value,
    format: Option<String>,
}

#[derive(Deserialize)]
struct Quantization {
    #[serde(rename = "type")]
    kind: Option<String>,
    num_bits: usize,
    strategy: Option<String>,
    group_size: Option<i64>,
    block_structure: Option<Value>,
    symmetric: Option<bool>,
}

impl Quantization {
    fn format(self) -> Result<Minifloat> {
        let Self { kind, num_bits, strategy, group_size, block_structure, symmetric } = self;
        let (kind, strategy) = (kind.as_deref().unwrap_or("int"), strategy.as_deref().unwrap_or("tensor"));
        ensure!(symmetric != Some(false), unsupported("compressed-tensors asymmetric"));
        Ok(match (kind, num_bits, strategy, group_size) {
            ("float", 4, _, Some(16)) => Minifloat::Nvfp4,
            ("float", 8, _, Some(32)) => Minifloat::Mxfp8,
            ("float", 8, "tensor" | "channel", _) => Minifloat::Fp8,
            ("float", 8, "block", _) if block_structure == Some(BLOCK.into()) => Minifloat::BlockFp8,
            _ => {
                let size = block_structure.or(group_size.map(Value::from)).map(|size| format!(" of {size}"));
                let by = format!("{strategy:?}{}", size.unwrap_or_default());
                bail!(unsupported(&format!("compressed-tensors {num_bits}-bit {kind:?} (by {by})")))
            }
        })
    }
}

fn check_storage(format: &str) -> Result<()> {
    let known = ["nvfp4-pack-quantized", "float-quantized", "mxfp8-quantized", "naive-quantized", "mixed-precision"];
    ensure!(known.contains(&format), unsupported(&format!("compressed-tensors {format:?}")));
    Ok(())
}
