//! A checkpoint's `config.json`.

use anyhow::{Result, anyhow, ensure};
use serde::de::DeserializeOwned;
use serde_json::Value;

#[derive(Clone, Debug)]
pub struct Config(Value);

impl Config {
    pub fn from_json(json: Value) -> Self {
        Self(json)
    }

    pub fn model_type(&self) -> Option<&str> {
        self.0["model_type"].as_str()
    }

    /// The first of its `architectures`.
    pub fn architecture(&self) -> Option<&str> {
        self.0["architectures"][0].as_str()
    }

    /// Whether it describes a drafter that uses its target's tokenizer and embedding table.
    pub fn is_attached_drafter(&self) -> bool {
        self.architecture().is_some_and(|name| name.ends_with("DraftModel"))
            || self
                .model_type()
                .is_some_and(|name| ["_mtp", "_assistant", "_dspark"].iter().any(|end| name.ends_with(end)))
    }

    /// The language model's own settings. A config that also describes other towers nests them, and leaves some, such
    /// as the quantisation, at the top.
    pub fn text(&self) -> Self {
        self.lift("text_config")
    }

    pub fn section(&self, name: &str) -> Option<Self> {
        self.0.get(name).filter(|section| section.is_object()).cloned().map(Self)
    }

    /// The settings of a nested `section` over those at the top.
    pub fn lift(&self, section: &str) -> Self {
        self.under(&Self(self.0[section].clone()))
    }

    /// Its settings where `other` has none.
    pub fn under(&self, other: &Self) -> Self {
        let mut merged = self.0.clone();
        if let (Some(merged), Some(other)) = (merged.as_object_mut(), other.0.as_object()) {
            merged.extend(other.clone().into_iter().filter(|(_, value)| !value.is_null()));
        }
        Self(merged)
    }

    pub fn without(&self, settings: &[&str]) -> Self {
        let mut rest = self.0.clone();
        rest.as_object_mut().into_iter().for_each(|all| all.retain(|name, _| !settings.contains(&name.as_str())));
        Self(rest)
    }

    /// Refuses by name any of these settings that is given another value than the one supported.
    pub fn expect(&self, settings: &[(&str, Value)]) -> Result<()> {
        for (name, supported) in settings {
            let given = &self.0[name];
            ensure!(given.is_null() || given == supported, "{name} is {given}; only {supported} is supported");
        }
        Ok(())
    }

    /// Reads the fields that `T` names and ignores the rest.
    pub fn parse<T: DeserializeOwned>(&self) -> Result<T> {
        serde_path_to_error::deserialize(&self.0).map_err(|error| anyhow!("config.json: {error}"))
    }
}
