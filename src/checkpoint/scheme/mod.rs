//! The weight format that a checkpoint's configs declare, and the refusal of those that cannot be read.

mod layers;

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use self::layers::Layers;
use super::{AFFINE_BITS, Codebook, Config, Float, Format, Minifloat, Trellis, json};

/// ModelOpt may declare its format here and nowhere else.
pub const MODELOPT_CONFIG: &str = "hf_quant_config.json";

/// Refuses a format by name, with what would work instead.
pub fn unsupported(format: &str) -> Error {
    anyhow!(
        "{format} weights are not supported. Use the original safetensors checkpoint (bf16, f16 or f32), which \
         `--quantize 4` or `--quantize 8` packs at load, one in NVFP4, FP8 or EXL3, or an MLX one at 2 to 8 bits"
    )
}

type Settings = Map<String, Value>;

#[derive(Debug)]
pub struct Scheme {
    float: Float,
    quantization: Quantization,
    /// Of routed experts, where it is declared apart.
    experts: Option<Format>,
}

#[derive(Debug)]
enum Quantization {
    None,
    Mlx {
        packing: Packing,
        overrides: HashMap<String, Packing>,
    },
    Scaled(Layers),
    /// Near the average of the layers, whose bits differ, and any that the head has.
    Exl3 {
        body: Trellis,
        head: Option<Trellis>,
    },
}

/// One of MLX's modes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Packing {
    Affine { bits: usize, group: usize },
    Minifloat(Minifloat),
}

#[derive(Deserialize)]
struct Declared {
    dtype: Option<String>,
    torch_dtype: Option<String>,
    expert_dtype: Option<String>,
    quantization: Option<Settings>,
    quantization_config: Option<Settings>,
}

impl Scheme {
    pub fn read(dir: &Path, config: &Config) -> Result<Self> {
        let declared: Declared = config.text().parse()?;
        let settings = declared.quantization.or(declared.quantization_config).unwrap_or_default();
        let quantization = Quantization::read(dir, &settings)?;
        let dtype = declared.dtype.or(declared.torch_dtype);
        let float = match dtype.as_deref().map(|dtype| dtype.trim_start_matches("torch.")) {
            None | Some("bfloat16" | "auto") => Float::Bf16,
            Some("float16") => Float::F16,
            Some("float32") => Float::F32,
            Some(other) => bail!(unsupported(&format!("{other:?}"))),
        };
        let experts = match &quantization {
            Quantization::Scaled(_) if declared.expert_dtype.as_deref() == Some("fp4") => {
                Some(Format::Minifloat(Minifloat::Mxfp4))
            }
            Quantization::Mlx { overrides, .. } => {
                let stacks = overrides.iter().filter(|(module, _)| module.contains(".switch_mlp."));
                stacks.map(|(_, own)| own.format(float)).find(|own| matches!(own, Format::Minifloat(_)))
            }
            _ => None,
        };
        Ok(Self { float, quantization, experts })
    }

    pub fn format(&self) -> Format {
        self.formats()[0]
    }

    /// That of most matrices comes first.
    pub fn formats(&self) -> Vec<Format> {
        match &self.quantization {
            Quantization::None => vec![Format::Dense(self.float)],
            Quantization::Mlx { packing, overrides } => {
                [packing].into_iter().chain(overrides.values()).map(|own| own.format(self.float)).collect()
            }
            Quantization::Scaled(layers) => {
                self.experts.into_iter().chain(layers.formats.iter().copied().map(Format::Minifloat)).collect()
            }
            Quantization::Exl3 { body, head } => [body].into_iter().chain(head).copied().map(Format::Trellis).collect(),
        }
    }

    /// For an estimate, before the module's tensors can be seen.
    pub fn likely_format(&self, module: &str) -> Format {
        if let Some(format) = self.experts.filter(|_| module.contains(".experts.")) {
            return format;
        }
        match &self.quantization {
            Quantization::None => Format::Dense(self.float),
            Quantization::Mlx { packing, .. } => packing.format(self.float),
            Quantization::Scaled(layers) => layers.format(module).map_or(Format::Dense(self.float), Format::Minifloat),
            Quantization::Exl3 { head, .. } if module.ends_with("lm_head") => {
                head.map_or(Format::Dense(self.float), Format::Trellis)
            }
            Quantization::Exl3 { body, .. } => Format::Trellis(*body),
        }
    }

    /// How MLX packed a module, if its tensors show that it did.
    pub fn packing(&self, module: &str) -> Option<Packing> {
        let Quantization::Mlx { packing, overrides } = &self.quantization else { return None };
        Some(*overrides.get(module).unwrap_or(packing))
    }

    pub fn is_quantised(&self) -> bool {
        !matches!(self.quantization, Quantization::None)
    }

    pub fn is_exl3(&self) -> bool {
        matches!(self.quantization, Quantization::Exl3 { .. })
    }

    /// Whether it declares that weights in this format take FP8 inputs, whose scales are found as they come.
    pub fn has_dynamic_inputs(&self, format: Minifloat) -> bool {
        format.may_narrow_inputs()
            && matches!(&self.quantization, Quantization::Scaled(it) if it.dynamic.contains(&format))
    }

    /// Whether it declares weights that have a `weight_scale`.
    pub fn has_scaled_layers(&self) -> bool {
        matches!(self.quantization, Quantization::Scaled(_))
    }
}

impl Quantization {
    fn read(dir: &Path, settings: &Settings) -> Result<Self> {
        let has_modelopt_file = dir.join(MODELOPT_CONFIG).exists();
        // GPTQ and AWQ have `bits` and `group_size` too, so they must be ruled out first.
        let layers = match method(settings).as_deref() {
            None if settings.contains_key("bits") => return Self::of_mlx(settings),
            None | Some("modelopt") if has_modelopt_file => {
                let file: Settings = json::read(&dir.join(MODELOPT_CONFIG))?;
                let own = file.get("quantization").and_then(Value::as_object).unwrap_or(&file);
                Layers::of_modelopt(own).context(MODELOPT_CONFIG)?
            }
            Some("modelopt") => Layers::of_modelopt(settings)?,
            Some("compressed-tensors") => Layers::of_compressed_tensors(settings)?,
            Some("fp8") => Layers::of_block_fp8(settings)?,
            Some("exl3") => return Self::of_exl3(settings),
            Some(name @ ("gptq" | "awq" | "gguf" | "exl2" | "hqq")) => {
                bail!(unsupported(&name.to_uppercase()))
            }
            Some(name @ "bitsandbytes") => bail!(unsupported(name)),
            Some(other) => bail!(unsupported(&format!("{other:?}"))),
            None if settings.is_empty() => return Ok(Self::None),
            None => {
                return Err(unsupported("these").context("the quantization settings have no quant_method and no bits"));
            }
        };
        Ok(Self::Scaled(layers))
    }

    /// These are summaries. At load, a layer's own tensors tell its bits and its codebook.
    fn of_exl3(settings: &Settings) -> Result<Self> {
        #[derive(Deserialize)]
        struct Fields {
            bits: f32,
            head_bits: Option<f32>,
            codebook: Option<String>,
        }
        let Fields { bits, head_bits, codebook } = parse(settings)?;
        let name = codebook.as_deref().unwrap_or(Codebook::ThreeInst.name());
        let codebook = Codebook::ALL.into_iter().find(|known| known.name() == name);
        let codebook = codebook.ok_or_else(|| unsupported(&format!("EXL3 {name:?}")))?;
        // Rounded down, so that no model is refused for memory that it would not take.
        let within = |bits: f32| (0..=((2.0 * bits) as usize).min(16)).rev().find_map(|it| Trellis::new(it, codebook));
        let body = within(bits).ok_or_else(|| unsupported(&format!("{bits}-bit EXL3")))?;
        Ok(Self::Exl3 { body, head: within(head_bits.unwrap_or(bits)).filter(|_| head_bits != Some(16.0)) })
    }

    fn of_mlx(settings: &Settings) -> Result<Self> {
        let (packing, mut overrides) = (Packing::parse(settings)?, HashMap::new());
        // Any other key is a module. One that is not packed has no scales, which is how it is told at load.
        for (module, own) in settings {
            if let Some(own) = own.as_object().filter(|own| !own.is_empty()) {
                let packing = Packing::parse(own).with_context(|| format!("the format of {module:?}"))?;
                overrides.insert(module.clone(), packing);
            }
        }
        Ok(Self::Mlx { packing, overrides })
    }
}

/// The name of a quantiser other than MLX, in lower case.
fn method(settings: &Settings) -> Option<String> {
    if ["load_in_4bit", "load_in_8bit"].iter().any(|&key| settings.get(key) == Some(&Value::Bool(true))) {
        return Some("bitsandbytes".into());
    }
    let method = settings.get("quant_method").filter(|method| !method.is_null())?;
    Some(method.as_str().map_or_else(|| method.to_string(), str::to_lowercase))
}

impl Packing {
    fn parse(settings: &Settings) -> Result<Self> {
        #[derive(Deserialize)]
        struct Fields {
            bits: Option<usize>,
            group_size: Option<usize>,
            mode: Option<String>,
        }
        let Fields { bits, group_size, mode } = parse(settings)?;
        // A module's missing fields take its mode's defaults, not the checkpoint's values.
        let mini = match mode.as_deref() {
            None | Some("affine") => return Self::affine(bits.unwrap_or(4), group_size.unwrap_or(64)),
            Some("mxfp4") => Minifloat::Mxfp4,
            Some("mxfp8") => Minifloat::Mxfp8,
            Some("nvfp4") => Minifloat::Nvfp4,
            Some(other) => bail!(unsupported(&format!("MLX {other:?}"))),
        };
        let (name, own_bits, own_group) = (mini.name(), mini.bits(), mini.scaling().group());
        ensure!(
            bits.is_none_or(|bits| bits == own_bits) && group_size.is_none_or(|group| group == own_group),
            "{name} must have {own_bits} bits and a group_size of {own_group}"
        );
        Ok(Self::Minifloat(mini))
    }

    pub fn affine(bits: usize, group: usize) -> Result<Self> {
        ensure!(AFFINE_BITS.contains(&bits), unsupported(&format!("MLX {bits}-bit")));
        ensure!(matches!(group, 32 | 64 | 128), "group_size is {group}, and must be 32, 64 or 128");
        Ok(Self::Affine { bits, group })
    }

    fn format(self, scales: Float) -> Format {
        match self {
            Self::Affine { bits, group } => Format::Affine { bits, group, scales },
            Self::Minifloat(mini) => Format::Minifloat(mini),
        }
    }
}

fn parse<T: DeserializeOwned>(settings: &Settings) -> Result<T> {
    serde_path_to_error::deserialize(settings).context("the quantization settings")
}
