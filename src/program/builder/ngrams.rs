//! The call that adds n-gram embeddings to a residual of several streams.

use super::{Braid, Builder};
use crate::program::{BufferId, NGram, Notes, Op, Role, STREAMS, TableSpec};

impl Builder {
    /// `query` is the streams as [`Self::inject`] has just left them. A program has one table.
    pub fn ngrams(&mut self, braid: &Braid, query: BufferId, module: &str, table: TableSpec, epsilon: f32) {
        let (streams, width, name) = (braid.buffer(), self.width(query), |part: &str| format!("{module}.{part}"));
        let out = self.buffer(table.width(), Role::Activation);
        assert!(self.program.table.replace(table).is_none(), "there is a table already");
        self.program.body.push(Op::NGram(NGram::Lookup { out }));
        let [key, value] = [("key_proj", width), ("value_proj", width / STREAMS)]
            .map(|(part, len)| self.linear(out, &name(part), len));
        let norms = ["norm_key", "norm_conv"].map(|part| self.gain(&name(part), width, epsilon));
        let kernel = self.vector(name("conv1d.weight"), NGram::TAPS * width, 0.0);
        let notes = self.notes(Notes { width, group: 1, window: Some(NGram::REACH) });
        let ops = [NGram::Recall { streams, query, key, value, norms, notes }, NGram::Echo { streams, notes, kernel }];
        self.program.body.extend(ops.map(Op::NGram));
    }
}
