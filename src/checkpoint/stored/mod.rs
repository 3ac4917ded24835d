//! The tensors of a checkpoint's safetensors files, mapped into memory.
#![allow(unsafe_code)]

mod minifloats;
mod trellises;

use std::borrow::Cow;
use std::collections::HashMap;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::SystemTime;

use anyhow::{Context, Result, bail, ensure};
use candle_core::{DType, Device};
use memmap2::{Advice, Mmap, UncheckedAdvice};
use safetensors::{Dtype, SafeTensorError, SafeTensors};

use super::scheme::{Packing, Scheme, unsupported};
use super::{Float, Format, Matrix, Shape, Trellis, Weights, shards};

/// A release walks every file's page tables, so thousands of small experts must not each make one.
const BYTES_BETWEEN_RELEASES: usize = 16 << 20;
/// The tensors of a module that may have a part for each output.
const BY_OUTPUT: [&str; 8] =
    ["", ".weight", ".weight_packed", ".trellis", ".scales", ".biases", ".weight_scale", ".scale"];

/// Matrices borrow from the mapping, so nothing is read before a backend asks for it.
pub struct Stored {
    files: Vec<Mapped>,
    tensors: HashMap<String, Tensor>,
    /// None where no config describes the formats, which the tensors then tell.
    scheme: Option<Scheme>,
    /// The bytes of matrices that have been read since the mappings' pages were last released.
    lent: AtomicUsize,
}

struct Mapped {
    file: File,
    map: Mmap,
    /// When it had last been written, as it was opened.
    modified: SystemTime,
}

struct Tensor {
    dtype: Dtype,
    shape: Vec<usize>,
    file: usize,
    bytes: Range<usize>,
}

/// Which outputs of a matrix to read, and whether to copy them from the file or to borrow them from its mapping.
struct Reading {
    outputs: Range<usize>,
    copies: bool,
}

impl Stored {
    pub(super) fn open(dir: &Path, scheme: Option<Scheme>) -> Result<Self> {
        let mut stored = Self::new(scheme);
        for name in shards::names(dir)? {
            let path = dir.join(&name);
            ensure!(name != shards::SINGLE || path.exists(), shards::explain_absence(&shards::list(dir)));
            stored.add(&path).context(name)?;
        }
        Ok(stored)
    }

    pub(super) fn open_side_file(path: &Path) -> Result<Self> {
        let mut stored = Self::new(None);
        stored.add(path)?;
        Ok(stored)
    }

    fn new(scheme: Option<Scheme>) -> Self {
        Self { files: Vec::new(), tensors: HashMap::new(), scheme, lent: AtomicUsize::new(0) }
    }

    /// A `weight` that compressed-tensors or EXL3 has renamed is found under its usual name too.
    pub fn shape(&self, name: &str) -> Option<Vec<usize>> {
        let tensor = self.tensors.get(name).or_else(|| self.tensors.get(&format!("{name}_packed")));
        tensor.map(|tensor| tensor.shape.clone()).or_else(|| self.trellis_shape(name))
    }

    fn add(&mut self, path: &Path) -> Result<()> {
        let file = File::open(path)?;
        // SAFETY: the mapping is only read. As with any mapped file, it must not be rewritten in place meanwhile;
        // downloads replace files by renaming.
        let map = unsafe { Mmap::map(&file) }?;
        let (header, metadata) = match SafeTensors::read_metadata(&map) {
            Ok(read) => read,
            Err(_) if map.starts_with(b"version https://git-lfs") => bail!("it is a pointer; run `git lfs pull`"),
            Err(
                SafeTensorError::HeaderTooSmall
                | SafeTensorError::InvalidHeaderLength
                | SafeTensorError::MetadataIncompleteBuffer,
            ) => bail!("it is truncated or damaged: its {} bytes are not what its header describes", map.len()),
            Err(error) => bail!("it is not a safetensors file: {error}"),
        };
        let data = size_of::<u64>() + header;
        for (name, info) in metadata.tensors() {
            let bytes = data + info.data_offsets.0..data + info.data_offsets.1;
            let tensor = Tensor { dtype: info.dtype, shape: info.shape.clone(), file: self.files.len(), bytes };
            self.tensors.insert(name, tensor);
        }
        self.files.push(Mapped { modified: file.metadata()?.modified()?, file, map });
        Ok(())
    }

    /// The full name of one of a module's tensors, if it is there.
    fn part(&self, module: &str, part: &str) -> Option<String> {
        Some(format!("{module}.{part}")).filter(|name| self.tensors.contains_key(name))
    }

    fn named(&self, name: &str) -> Result<&Tensor> {
        self.tensors.get(name).with_context(|| format!("the checkpoint has no tensor {name}"))
    }

    fn tensor(&self, name: &str, shape: &[usize]) -> Result<&Tensor> {
        let tensor = self.named(name)?;
        // Experts' matrices are stacked, and read as one.
        let is_stack = matches!(tensor.shape[..], [count, outputs, inputs] if [count * outputs, inputs] == shape);
        ensure!(
            tensor.shape == shape || is_stack,
            "{name} has the shape {:?}, but config.json implies {shape:?}",
            tensor.shape
        );
        Ok(tensor)
    }

    /// The shape to expect of a tensor that is read flattened: its own, if that has `len` values.
    fn shape_with(&self, name: &str, len: usize) -> Vec<usize> {
        self.shape(name).filter(|shape| shape.iter().product::<usize>() == len).unwrap_or(vec![len])
    }

    fn float(&self, name: &str, shape: &[usize]) -> Result<Float> {
        match self.tensor(name, shape)?.dtype {
            Dtype::BF16 => Ok(Float::Bf16),
            Dtype::F16 => Ok(Float::F16),
            Dtype::F32 => Ok(Float::F32),
            other => Err(unsupported(&other.to_string()).context(name.to_owned())),
        }
    }

    /// A matrix that is a bare parameter, as DFlash2's codebooks are, has no suffix.
    fn tensor_names(&self, module: &str) -> [String; 3] {
        let [weight, scales, biases] = ["weight", "scales", "biases"].map(|part| format!("{module}.{part}"));
        [if self.tensors.contains_key(module) { module.to_owned() } else { weight }, scales, biases]
    }

    /// For a module that has MLX's scales.
    fn packing(&self, module: &str, inputs: usize) -> Result<Packing> {
        if let Some(scheme) = &self.scheme {
            let missing = || format!("{module} is quantised, but config.json has no quantization settings");
            return scheme.packing(module).with_context(missing);
        }
        let (bits, group) = self.bits_and_group(module, inputs);
        Packing::affine(bits, group).with_context(|| format!("the shapes of {module} do not fit its {inputs} inputs"))
    }

    /// As the shapes of such a module imply.
    fn bits_and_group(&self, module: &str, inputs: usize) -> (usize, usize) {
        let [words, groups, _] =
            self.tensor_names(module).map(|name| self.shape(&name).and_then(|mut shape| shape.pop()));
        (words.unwrap_or(0).saturating_mul(32) / inputs, inputs / groups.unwrap_or(1).max(1))
    }

    fn check_words(&self, weight: &str, Shape { outputs, inputs }: Shape, bits: usize) -> Result<()> {
        let codes = self.tensor(weight, &[outputs, inputs * bits / 32])?.dtype;
        ensure!(codes == Dtype::U32, "{weight} is {codes}, but MLX packs codes into U32");
        Ok(())
    }

    /// Earlier matrices have been copied by now, and would count twice in the process's memory.
    fn release_before(&self, bytes: usize) {
        if self.lent.fetch_add(bytes, Ordering::Relaxed) < BYTES_BETWEEN_RELEASES {
            return;
        }
        self.lent.store(bytes, Ordering::Relaxed);
        for Mapped { map, .. } in &self.files {
            // SAFETY: the mapping is shared and never written, so a page that is read again has the same bytes.
            unsafe { map.unchecked_advise(UncheckedAdvice::DontNeed) }.ok();
        }
    }

    /// A tensor's bytes, once its type and shape have been checked.
    fn bytes(&self, name: &str) -> &[u8] {
        let tensor = &self.tensors[name];
        &self.files[tensor.file].map[tensor.bytes.clone()]
    }

    /// Those of some of its `count` rows.
    fn row_bytes(&self, name: &str, count: usize, reading: &Reading) -> Result<Cow<'_, [u8]>> {
        let tensor = &self.tensors[name];
        let (Mapped { file, map, modified }, range) = (&self.files[tensor.file], tensor.rows(count, &reading.outputs));
        if !reading.copies {
            return Ok(map[range].into());
        }
        let mut bytes = vec![0; range.len()];
        file.read_exact_at(&mut bytes, range.start as u64).with_context(|| format!("cannot read {name} from disk"))?;
        ensure!(
            file.metadata()?.modified()? == *modified,
            "the file that holds {name} has changed since the model loaded"
        );
        Ok(bytes.into())
    }

    fn read(&self, module: &str, shape: Shape, reading: &Reading) -> Result<Matrix<'_>> {
        let (format, own) = (self.format(module, shape)?, Shape { outputs: reading.outputs.len(), ..shape });
        if !reading.copies {
            self.release_before(format.bytes(own));
        }
        if let Some(parts) = self.minifloat_parts(module, shape)? {
            return self.minifloat_matrix(&parts, shape, reading);
        }
        let [weight, scales, biases] = self.tensor_names(module);
        let bytes = |name: &str, count: usize| self.row_bytes(name, count, reading);
        Ok(match format {
            Format::Trellis(_) => {
                ensure!(own == shape, "{module} is EXL3, which is read only whole");
                Matrix::new(Trellis::padded(shape), format, bytes(&format!("{module}.trellis"), shape.outputs)?)
            }
            Format::Affine { .. } => {
                let [data, scales, biases] = [weight, scales, biases].map(|name| bytes(&name, shape.outputs));
                Matrix { scales: scales?, biases: biases?, ..Matrix::new(own, format, data?) }
            }
            _ => {
                let stored = self.dense_shape(&weight, shape);
                Matrix::new(Shape { inputs: stored.inputs, ..own }, format, bytes(&weight, stored.outputs)?)
                    .cropped(own)
            }
        })
    }
}

impl Tensor {
    /// Where some of its `count` rows lie in its file.
    fn rows(&self, count: usize, rows: &Range<usize>) -> Range<usize> {
        let [start, end] = [rows.start, rows.end].map(|row| self.bytes.len() as u128 * row as u128 / count as u128);
        self.bytes.start + start as usize..self.bytes.start + end as usize
    }
}

impl Weights for Stored {
    fn format(&self, module: &str, shape @ Shape { outputs, inputs }: Shape) -> Result<Format> {
        if let Some(parts) = self.minifloat_parts(module, shape)? {
            return Ok(Format::Minifloat(parts.format));
        }
        if let Some(trellis) = self.trellis(module, shape)? {
            return Ok(Format::Trellis(trellis));
        }
        let [weight, scales, biases] = self.tensor_names(module);
        ensure!(!self.tensors.contains_key(&format!("{module}.qweight")), unsupported("GPTQ and AWQ"));
        if !self.tensors.contains_key(&scales) {
            let stored = self.named(&weight)?.dtype;
            ensure!(
                !matches!(stored, Dtype::U8 | Dtype::I8 | Dtype::F8_E4M3),
                "{weight} is {stored}, but has no weight_scale"
            );
            let Shape { outputs, inputs } = self.dense_shape(&weight, shape);
            return Ok(Format::Dense(self.float(&weight, &[outputs, inputs])?));
        }
        let (bits, group) = match self.packing(module, inputs)? {
            Packing::Affine { bits, group } => (bits, group),
            Packing::Minifloat(mini) => bail!("{scales} is not U8, as the scales of {} must be", mini.name()),
        };
        ensure!(inputs.is_multiple_of(group), "{module} has {inputs} inputs, which groups of {group} do not divide");
        self.check_words(&weight, shape, bits)?;
        let float = self.float(&scales, &[outputs, inputs / group])?;
        ensure!(float == self.float(&biases, &[outputs, inputs / group])?, "{scales} and {biases} differ in type");
        Ok(Format::Affine { bits, group, scales: float })
    }

    fn matrix(&self, module: &str, shape: Shape) -> Result<Matrix<'_>> {
        self.read(module, shape, &Reading { outputs: 0..shape.outputs, copies: false })
    }

    fn rows(&self, module: &str, shape: Shape, outputs: Range<usize>) -> Result<Matrix<'_>> {
        self.read(module, shape, &Reading { outputs, copies: true })
    }

    fn prefetch(&self, module: &str, shape: Shape, outputs: Range<usize>) {
        for tensor in BY_OUTPUT.iter().filter_map(|part| self.tensors.get(&format!("{module}{part}"))) {
            let range = tensor.rows(shape.outputs, &outputs);
            self.files[tensor.file].map.advise_range(Advice::WillNeed, range.start, range.len()).ok();
        }
    }

    fn integers(&self, name: &str, len: usize) -> Result<Option<Vec<u64>>> {
        let values: Vec<i64> = match self.tensor(name, &self.shape_with(name, len))?.dtype {
            Dtype::I64 | Dtype::U64 => bytemuck::pod_collect_to_vec(self.bytes(name)),
            Dtype::I32 | Dtype::U32 => {
                bytemuck::pod_collect_to_vec::<_, i32>(self.bytes(name)).into_iter().map(i64::from).collect()
            }
            other => bail!("{name} is {other}, but must hold integers of 32 or 64 bits"),
        };
        let values = values.into_iter().map(u64::try_from).collect::<Result<_, _>>();
        values.map(Some).ok().with_context(|| format!("{name} holds a negative number"))
    }

    fn vector(&self, name: &str, len: usize) -> Result<Vec<f32>> {
        if let Some(signs) = self.signs(name, len)? {
            return Ok(signs);
        }
        let dtype = match self.float(name, &self.shape_with(name, len))? {
            Float::Bf16 => DType::BF16,
            Float::F16 => DType::F16,
            Float::F32 => DType::F32,
        };
        let vector = candle_core::Tensor::from_raw_buffer(self.bytes(name), dtype, &[len], &Device::Cpu)?;
        Ok(vector.to_dtype(DType::F32)?.to_vec1()?)
    }
}
