//! Images against transformers: their pixels, the tower's rows, and the logits of a prompt with three.

use super::*;
use crate::chat::images::{ImageFile, canvas, framed};
use crate::checkpoint::Rearranged;
use crate::models::vision::Running;
use crate::program::{Encoder, Picture, Pixels};
use crate::testing::with_tower;

/// The second's tower is in MLX's layout.
const SEEING: [&str; 4] = ["qwen3_5", "qwen3_5_moe", "qwen4_exp", "glm5_next"];
/// One is enlarged, one is shrunk, and one is all but left alone.
const IMAGES: [&str; 3] = ["small.png", "large.png", "middling.png"];
const MOST_TOKENS: usize = 64;

struct Case {
    program: Program,
    weights: Arc<dyn Weights>,
    tower: Tower,
    pixels: [Pixels; 3],
    expected: Vec<u8>,
}

impl Case {
    fn open(name: &str) -> Self {
        let dir = with_tower(name);
        let (checkpoint, processor) = (Checkpoint::open(dir.path()).unwrap(), ProcessorSettings::read(dir.path()));
        let (family, weights) = (Family::of(&checkpoint.config).unwrap(), checkpoint.weights().unwrap());
        let tower = family.tower(&checkpoint.config, processor.unwrap(), &|name| weights.shape(name)).unwrap();
        let model = family.build_for(&checkpoint.config, &|name| weights.shape(name)).unwrap();
        let pixels = IMAGES.map(|name| {
            let file = ImageFile::open(fs::read(fixture("images").join(name)).unwrap()).unwrap();
            framed(tower.framing, file.decode().unwrap(), canvas(tower.framing, file.size, MOST_TOKENS).unwrap())
        });
        let expected = fs::read(dir.path().join("expected.safetensors")).unwrap();
        Self { program: model.program.with_pictures(&tower.axes), weights: Arc::new(weights), tower, pixels, expected }
    }

    fn rows(&self, name: &str, float: Float) -> Logits {
        rows(&SafeTensors::deserialize(&self.expected).unwrap(), name, float)
    }

    /// The prompt, and the place of each image in it.
    fn prompt(&self) -> (Vec<u32>, Vec<Picture>) {
        let (tokens, block) = (tokens(&SafeTensors::deserialize(&self.expected).unwrap()), self.tower.framing.block);
        let starts = (1..tokens.len()).filter(|&at| tokens[at - 1..=at] == self.tower.markers[..2]);
        let picture = |(start, own): (usize, &Pixels)| Picture {
            start,
            rows: own.height / block,
            columns: own.width / block,
            side: 1,
        };
        let pictures = starts.zip(&self.pixels).map(picture).collect();
        (tokens, pictures)
    }

    fn encode(&self, backend: &dyn Backend) -> Logits {
        let weights = Rearranged { source: self.weights.clone(), arrangements: self.tower.arrangements.clone() };
        let program = self.tower.program.clone().compile(&weights).unwrap();
        let runner = backend.load(&program, &weights, Tower::capacity(MOST_TOKENS)).unwrap();
        let mut tower = Running::new(self.tower.clone(), runner, &weights).unwrap();
        let rows = self.pixels.each_ref().map(|pixels| tower.encode(pixels).unwrap()).concat();
        rows.chunks(program.vocabulary()).map(<[f32]>::to_vec).collect()
    }

    /// Of every position, in passes of so many rows.
    fn logits(&self, backend: &dyn Backend, features: &Logits, chunk: usize) -> Logits {
        let (tokens, pictures) = self.prompt();
        let (mut runner, mut logits) = (load(backend, &self.program, self.weights.as_ref(), tokens.len()), Vec::new());
        let (pages, mut features) = (Vec::from_iter(0..runner.capacity().pages as PageId), features.iter());
        for start in (0..tokens.len()).step_by(chunk) {
            let (mut nodes, mut batch) =
                (Node::chain(&tokens[start..tokens.len().min(start + chunk)]), Batch::default());
            nodes.iter_mut().for_each(|node| node.output = Some(Output::Logits));
            batch.push(&pages, start, &nodes, 0);
            batch.follow(&tokens[..start]);
            batch.show(pictures.clone());
            let given = (0..nodes.len()).filter(|row| tokens[start + row] == self.tower.markers[1]);
            given.for_each(|row| batch.give(row..row + 1, features.next().unwrap().clone()));
            for outcome in runner.run(&batch).unwrap() {
                let Outcome::Logits(row) = outcome else { panic!("asked for logits and got {outcome:?}") };
                logits.push(row);
            }
        }
        logits
    }
}

#[test]
fn patches_are_those_of_each_processor() {
    for (name, case) in SEEING.map(|name| (name, Case::open(name))) {
        let block = case.tower.framing.block;
        let patches = case.pixels.iter().flat_map(|pixels| {
            let picture = Picture { start: 0, rows: pixels.height / block, columns: pixels.width / block, side: 2 };
            let places = picture.positions().map(move |at| Picture::spot(&[picture], at).map(|along| along as usize));
            places.flat_map(|[_, down, across]| {
                let mut values = vec![0.0; case.tower.patch_len()];
                case.tower.write_patch(pixels, [down, across], &mut values);
                values
            })
        });
        let (own, expected) = (Vec::from_iter(patches), case.rows("patches", Float::F16).concat());
        // One step of a byte is over seven times this.
        assert!(own.len() == expected.len() && own.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1.1e-3), "{name}");
    }
}

#[test]
fn the_reference_matches_transformers_on_a_prompt_with_images() {
    for (name, case) in SEEING.map(|name| (name, Case::open(name))) {
        let ((tokens, pictures), mut features) = (case.prompt(), case.rows("features", Float::F32).into_iter());
        let shown =
            pictures.into_iter().map(|it| (it, features.by_ref().take(it.positions().len()).flatten().collect()));
        let got = reference::logits_with(&case.program, case.weights.as_ref(), &tokens, shown.collect()).unwrap();
        check_close(&case.rows("logits", Float::F32), &got, 1e-4, 0).unwrap_or_else(|error| panic!("{name}: {error}"));
    }
}

fn check_images(backend: &dyn Backend, tolerance: f32) {
    for (name, case) in SEEING.map(|name| (name, Case::open(name))) {
        let close = |what: &str, got: &Logits, tolerance, outliers| {
            let worst = check_close(&case.rows(what, Float::F32), got, tolerance, outliers);
            println!(
                "{name}: {what} are off by {:.1e}",
                worst.unwrap_or_else(|error| panic!("{name}: {what}: {error}"))
            );
        };
        close("features", &case.encode(backend), tolerance, 0);
        // Each half is checked on the same inputs as transformers had.
        let features = case.rows("features", Float::F32);
        let logits = case.logits(backend, &features, 64);
        let has_near_ties = SEEING[1..3].contains(&name);
        close("logits", &logits, HYBRID_GAIN * tolerance, if has_near_ties { 8 } else { 0 });
        assert!(logits == case.logits(backend, &features, 7), "{name}: the size of a chunk changed a bit");
    }
}

#[test]
fn the_cpu_matches_transformers_on_images() {
    check_images(&Cpu::new(2, Precision::Full).unwrap(), 2e-2);
}

#[cfg(any(target_os = "macos", target_arch = "x86_64"))]
#[test]
#[ignore = "needs a Mac, or clang for the stand-in"]
fn metal_matches_transformers_on_images() {
    check_images(&crate::backend::metal::tests::unchecked(), GPU_TOLERANCE);
}

#[cfg(not(target_os = "macos"))]
#[test]
#[ignore = "needs an NVIDIA GPU"]
fn cuda_matches_transformers_on_images() {
    check_images(&crate::backend::cuda::Cuda::open(0, false).unwrap(), GPU_TOLERANCE);
}
