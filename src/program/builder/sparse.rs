//! The calls for notes, pools, and attention over them.

use super::Builder;
use crate::program::{
    BufferId, HeadNorm, Index, Keys, Norm, Notes, NotesId, Op, Place, Pooling, Prepare, Role, Sight, Sparse, Turn,
    VectorId, View,
};

pub struct PoolSpec {
    pub values: View,
    /// Of each position's values, before they are pooled.
    pub value_norm: Option<HeadNorm>,
    /// One for each value, and their biases. Without them, a pool is the mean.
    pub scores: Option<(View, VectorId)>,
    pub group: usize,
    pub overlaps: bool,
    pub norm: Option<Norm>,
    pub turn: Option<Turn>,
}

#[derive(Default)]
pub struct LatentSpec {
    pub sight: Sight,
    pub pools: Option<NotesId>,
    pub index: Option<Index>,
    pub sinks: Option<VectorId>,
    pub scale: f32,
}

impl Builder {
    /// Normalises and turns each head, where asked.
    pub fn prepare(
        &mut self,
        input: View,
        head_dim: usize,
        norm: Option<HeadNorm>,
        turn: Option<Turn>,
        role: Role,
    ) -> BufferId {
        let out = self.buffer(input.width, role);
        self.program.body.push(Op::Prepare(Prepare { input, head_dim, norm, turn, out: Place::Buffer(out) }));
        out
    }

    /// A projection that is normalised, as another's input.
    pub fn norm_of(&mut self, input: View, module: &str, epsilon: f32) -> BufferId {
        let norm = self.gain(module, input.width, epsilon);
        self.prepare(input, input.width, Some(norm.into()), None, Role::Activation)
    }

    /// Starts a layer of notes, which are read no further back than any `window`.
    pub fn note(&mut self, input: View, norm: Norm, turn: Option<Turn>, window: Option<usize>) -> NotesId {
        let notes = self.notes(Notes { width: input.width, group: 1, window });
        self.add_note(input, Some(norm.into()), turn, Place::Notes(notes, 0));
        notes
    }

    pub fn pool(&mut self, spec: PoolSpec) -> NotesId {
        let pooling = self.note_members(spec);
        self.add_pooling(pooling)
    }

    /// Any of several. All their members are noted first, so that a GPU can take ops of a kind together.
    pub fn pools<const N: usize>(&mut self, specs: [Option<PoolSpec>; N]) -> [Option<NotesId>; N] {
        let poolings = specs.map(|spec| spec.map(|spec| self.note_members(spec)));
        poolings.map(|pooling| pooling.map(|pooling| self.add_pooling(pooling)))
    }

    fn note_members(&mut self, spec: PoolSpec) -> Pooling {
        let PoolSpec { values, value_norm, scores, group, overlaps, norm, turn } = spec;
        let (width, window) = (values.width << usize::from(scores.is_some()), Some(Pooling::reach(group, overlaps)));
        let raw = self.notes(Notes { width, group: 1, window });
        self.add_note(values, value_norm, None, Place::Notes(raw, 0));
        scores.inspect(|&(scores, _)| self.add_note(scores, None, None, Place::Notes(raw, values.width)));
        let pooled = self.notes(Notes { width: values.width >> usize::from(overlaps), group, window: None });
        let biases = scores.map(|(_, biases)| biases);
        Pooling { raw, pooled, biases, overlaps, norm, turn }
    }

    fn add_pooling(&mut self, pooling: Pooling) -> NotesId {
        self.program.body.push(Op::Pool(pooling));
        pooling.pooled
    }

    /// Attention in which a note is every head's key and value.
    pub fn latent_attention(&mut self, query: BufferId, notes: NotesId, spec: LatentSpec) -> BufferId {
        let (LatentSpec { sight, pools, index, sinks, scale }, keys) = (spec, Keys::Latent(notes));
        let out = self.buffer(self.width(query), Role::Activation);
        self.program.body.push(Op::Sparse(Sparse { query, keys, sight, pools, index, sinks, scale, gate: None, out }));
        out
    }

    /// Adds a note to a layer that has been started.
    pub fn add_note(&mut self, input: View, norm: Option<HeadNorm>, turn: Option<Turn>, out: Place) {
        self.program.body.push(Op::Prepare(Prepare { input, head_dim: input.width, norm, turn, out }));
    }

    pub(super) fn notes(&mut self, notes: Notes) -> NotesId {
        self.program.notes.push(notes);
        NotesId(self.program.notes.len() - 1)
    }
}
