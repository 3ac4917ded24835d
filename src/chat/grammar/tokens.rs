//! The tokenizer, as llguidance wants to see it.

use std::sync::Arc;

use llguidance::toktrie::{TokRxInfo, TokTrie, TokenizerEnv};

use crate::chat::reply::{CALL, CALL_END, dsml, glm};
use crate::chat::tokenizer::Tokenizer;
use crate::chat::{Chat, control};
use crate::sampling::Mask;

/// Forced text is tokenised again for each mask, so past this length it is done the quick way.
const MAX_CANONICAL_BYTES: usize = 1024;
const TAGS_OF_CALLS: [&str; 7] =
    [CALL, CALL_END, glm::TAGS.key, glm::TAGS.key_end, glm::VALUE, glm::TAGS.value_end, dsml::MARKER];

pub struct Tokens {
    trie: TokTrie,
    tokenizer: Arc<Tokenizer>,
}

impl Tokens {
    /// None for a model without an end token.
    ///
    /// No text matches a special token. As the reader has it, the tags of calls are text even where they are special,
    /// and Gemma's markers are tokens even where they are not.
    pub fn new(chat: &Chat) -> Option<Self> {
        let size = chat.vocabulary.size();
        let ends: Vec<_> = chat.end_tokens.iter().copied().filter(|&token| token < size).collect();
        let mut words: Vec<_> = (0..size).map(|token| chat.vocabulary.get(token).to_vec()).collect();
        let special = chat.tokenizer.added_tokens().filter(|added| added.special);
        let special = special.filter(|added| !TAGS_OF_CALLS.contains(&added.content.as_str()));
        let special = special.filter_map(|added| chat.tokenizer.id_of(&added.content));
        for token in special.chain(chat.call_markers()).chain(ends.iter().copied()) {
            words[token as usize] = [&[TokTrie::SPECIAL_TOKEN_MARKER], chat.vocabulary.get(token)].concat();
        }
        let trie = TokTrie::from(&TokRxInfo::new(size, *ends.first()?), &words).with_eos_tokens(&ends);
        Some(Self { trie, tokenizer: chat.tokenizer.clone() })
    }

    pub fn unending(&self) -> Mask {
        Mask::from_words(self.trie.eos_token_set().negated().as_slice())
    }

    /// The model's own ids for `text`, unless normalising or a special token makes them spell something else.
    fn canonical(&self, text: &str) -> Option<Vec<u32>> {
        let tokens = self.tokenizer.encode(&control::verbatim(text), false).ok()?;
        tokens.iter().flat_map(|&token| self.trie.token(token)).eq(text.as_bytes()).then_some(tokens)
    }
}

impl TokenizerEnv for Tokens {
    fn tok_trie(&self) -> &TokTrie {
        &self.trie
    }

    fn tokenize_bytes(&self, bytes: &[u8]) -> Vec<u32> {
        self.trie.tokenize_with_greedy_fallback(bytes, |text| {
            let canonical = if text.len() <= MAX_CANONICAL_BYTES { self.canonical(text) } else { None };
            canonical.unwrap_or_else(|| self.trie.greedy_tokenize(text.as_bytes()))
        })
    }
}
