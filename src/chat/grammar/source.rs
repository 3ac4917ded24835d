//! A grammar being put together: Lark rules, and the schemas and users' grammars that they refer to.

use llguidance::ParserFactory;
use llguidance::api::{GrammarInit, GrammarWithLexer, TopLevelGrammar};
use serde_json::Value;

/// For one schema, regex, list of choices or grammar.
pub const MAX_SOURCE_BYTES: usize = 256 << 10;
/// For all the parts of one request.
const MAX_TOTAL_BYTES: usize = 4 << 20;
const MAX_REASON_CHARACTERS: usize = 400;

pub struct Source<'a> {
    factory: &'a ParserFactory,
    lark: String,
    parts: Vec<GrammarWithLexer>,
    names: usize,
    bytes: usize,
}

impl<'a> Source<'a> {
    pub fn new(factory: &'a ParserFactory) -> Self {
        Self { factory, lark: "GAP: /\\n{1,2}/\n".into(), parts: Vec::new(), names: 0, bytes: 0 }
    }

    pub fn define(&mut self, name: &str, expression: &str) {
        self.lark.extend([name, ": ", expression, "\n"]);
    }

    /// Defines a terminal, which is matched as one regex, and returns its name.
    pub fn terminal(&mut self, expression: &str) -> String {
        let name = self.new_name("T");
        self.define(&name, expression);
        name
    }

    /// Defines a rule, and returns its name.
    pub fn rule(&mut self, expression: &str) -> String {
        let name = self.new_name("rule");
        self.define(&name, expression);
        name
    }

    /// Checks a part by itself, so that its caller can say whose fault an error is, and returns a reference to it.
    pub fn part(&mut self, mut part: GrammarWithLexer) -> Result<String, String> {
        self.has_room()?;
        self.bytes += part.json_schema.as_ref().map_or(0, |schema| schema.to_string().len());
        let alone = GrammarInit::Serialized(TopLevelGrammar::from_grammar(part.clone()));
        alone
            .to_internal(Some(self.factory.tok_env().clone()), self.factory.limits().clone())
            .map_err(|e| reason(&e))?;
        let name = self.new_name("part");
        part.name = Some(name.clone());
        self.parts.push(part);
        Ok(format!("@{name}"))
    }

    /// Counts schemas that were reached by reference as if they had been written out, which bounds the work.
    pub fn visit(&mut self, schemas: usize) -> Result<(), String> {
        self.bytes += schemas * r##"{"$ref":"#/a"}"##.len();
        self.has_room()
    }

    fn has_room(&self) -> Result<(), String> {
        match self.bytes + self.lark.len() {
            ..=MAX_TOTAL_BYTES => Ok(()),
            _ => Err(format!("the request's schemas are together over the limit of {} MiB", MAX_TOTAL_BYTES >> 20)),
        }
    }

    pub fn finish(self) -> TopLevelGrammar {
        let grammars = [GrammarWithLexer::from_lark(self.lark)].into_iter().chain(self.parts).collect();
        TopLevelGrammar { grammars, max_tokens: None }
    }

    pub fn new_name(&mut self, prefix: &str) -> String {
        self.names += 1;
        format!("{prefix}{}", self.names)
    }
}

/// Lark reads a string as JSON does, except that DEL must be escaped.
pub fn literal(text: &str) -> String {
    Value::from(text).to_string().replace('\u{7f}', "\\u007f")
}

/// A terminal for any text in which no `<` is followed by `rest`, written as runs so that a mask can take whole slices
/// of the vocabulary.
pub fn without_tag(rest: &str) -> String {
    format!(r#"/[^<]*/ ("<" (/[^<]*/ & ~({} /(?s:.*)/)))*"#, literal(rest))
}

/// An error of llguidance, on one line and without its listings and its advice on its own options.
pub fn reason(error: &anyhow::Error) -> String {
    let text = error.to_string();
    let lines = text.lines().take_while(|line| !line.starts_with('<') && !line.contains(" | "));
    let line = lines.map(str::trim).collect::<Vec<_>>().join(" ");
    let line = if line.is_empty() { text.lines().next().unwrap_or_default() } else { &line };
    let line = line.replace("Unimplemented keys", "these keywords are not supported");
    match line.contains("coerce_one_of") {
        true => "oneOf is supported only where no value could fit two branches; use anyOf".into(),
        false => line.chars().take(MAX_REASON_CHARACTERS).collect(),
    }
}
