//! Takes typed fields out of a JSON object, with errors that name them. Null is the same as absent.

use std::ops::RangeInclusive;

use serde_json::{Map, Value};

use super::error::ApiError;

/// Up to here a float is one integer, and not the rounding of several.
const EXACT_INTEGERS: f64 = (1u64 << 53) as f64;

pub struct Fields {
    /// Where the object is in the request, such as `messages[2].`.
    path: String,
    fields: Map<String, Value>,
}

impl Fields {
    pub fn root(fields: Map<String, Value>) -> Self {
        Self { path: String::new(), fields }
    }

    pub fn nested(name: &str, value: Value) -> Result<Self, ApiError> {
        match value {
            Value::Object(fields) => Ok(Self { path: format!("{name}."), fields }),
            _ => Err(ApiError::field(name, "must be an object")),
        }
    }

    /// The objects of the list `name`.
    pub fn list(name: &str, items: Vec<Value>) -> Result<Vec<Self>, ApiError> {
        items.into_iter().enumerate().map(|(at, item)| Self::nested(&format!("{name}[{at}]"), item)).collect()
    }

    /// The field's full name.
    pub fn name(&self, field: &str) -> String {
        format!("{}{field}", self.path)
    }

    pub fn error(&self, field: &str, rule: &str) -> ApiError {
        ApiError::field(&self.name(field), rule)
    }

    pub fn peek(&self, field: &str) -> Option<&Value> {
        self.fields.get(field).filter(|value| !value.is_null())
    }

    /// Fails if a field has not been taken.
    pub fn exhausted(&self) -> Result<(), ApiError> {
        let left = self.fields.iter().find(|(_, value)| !value.is_null());
        left.map_or(Ok(()), |(field, _)| Err(self.error(&format!("{field:.64}"), "is not a known field")))
    }

    pub fn take(&mut self, field: &str) -> Option<Value> {
        self.fields.swap_remove(field).filter(|value| !value.is_null())
    }

    /// Fails with `rule` where `convert` gives nothing.
    pub fn take_as<T>(
        &mut self,
        field: &str,
        rule: &str,
        convert: impl FnOnce(Value) -> Option<T>,
    ) -> Result<Option<T>, ApiError> {
        self.take(field).map(|value| convert(value).ok_or_else(|| self.error(field, rule))).transpose()
    }

    pub fn boolean(&mut self, field: &str) -> Result<Option<bool>, ApiError> {
        self.take_as(field, "must be true or false", |value| value.as_bool())
    }

    pub fn string(&mut self, field: &str) -> Result<Option<String>, ApiError> {
        self.take_as(field, "must be a string", |value| serde_json::from_value(value).ok())
    }

    pub fn required_string(&mut self, field: &str) -> Result<String, ApiError> {
        self.string(field)?.ok_or_else(|| self.error(field, "is required"))
    }

    pub fn object(&mut self, field: &str) -> Result<Option<Self>, ApiError> {
        self.take(field).map(|value| Self::nested(&self.name(field), value)).transpose()
    }

    /// An absent one has no fields.
    pub fn object_or_empty(&mut self, field: &str) -> Result<Self, ApiError> {
        Ok(self.object(field)?.unwrap_or_else(|| Self::root(Map::new())))
    }

    pub fn required_object(&mut self, field: &str) -> Result<Self, ApiError> {
        self.object(field)?.ok_or_else(|| self.error(field, "is required"))
    }

    pub fn objects(&mut self, field: &str) -> Result<Option<Vec<Self>>, ApiError> {
        match self.take(field) {
            Some(Value::Array(items)) => Self::list(&self.name(field), items).map(Some),
            Some(_) => Err(self.error(field, "must be a list")),
            None => Ok(None),
        }
    }

    pub fn number(&mut self, field: &str) -> Result<Option<f32>, ApiError> {
        self.take_as(field, "must be a finite number", |value| finite(&value))
    }

    pub fn fraction(&mut self, field: &str) -> Result<Option<f32>, ApiError> {
        self.number_in(field, 0.0..=1.0)
    }

    pub fn number_in(&mut self, field: &str, range: RangeInclusive<f32>) -> Result<Option<f32>, ApiError> {
        let rule = format!("must be a number from {} to {}", range.start(), range.end());
        self.take_as(field, &rule, |value| finite(&value).filter(|x| range.contains(x)))
    }

    pub fn integer_in(&mut self, field: &str, range: RangeInclusive<usize>) -> Result<Option<usize>, ApiError> {
        let rule = format!("must be an integer from {} to {}", range.start(), range.end());
        self.take_as(field, &rule, |value| integer(&value)?.try_into().ok().filter(|x| range.contains(x)))
    }

    pub fn integer(&mut self, field: &str) -> Result<Option<i128>, ApiError> {
        self.take_as(field, "must be an integer of at most 64 bits", |value| integer(&value))
    }

    pub fn count(&mut self, field: &str) -> Result<Option<usize>, ApiError> {
        let positive = |value| integer(&value).filter(|&count| count > 0);
        let count = self.take_as(field, "must be an integer of at least 1", positive)?;
        Ok(count.map(|count| count.try_into().unwrap_or(usize::MAX)))
    }
}

/// A number, or a string that spells one.
pub fn number(value: &Value) -> Option<f64> {
    value.as_f64().or_else(|| value.as_str()?.trim().parse().ok())
}

fn finite(value: &Value) -> Option<f32> {
    number(value).map(|number| number as f32).filter(|number| number.is_finite())
}

fn integer(value: &Value) -> Option<i128> {
    let exact = value.as_number().and_then(|number| number.as_i128()).or_else(|| value.as_str()?.trim().parse().ok());
    exact.or_else(|| number(value).filter(|x| x.fract() == 0.0 && x.abs() <= EXACT_INTEGERS).map(|x| x as i128))
}
