//! A request, and what its K and V must be.

use crate::{Adapter, KvManager, Media, Prompt, tests::model::digest};

#[derive(Clone, Default)]
pub(super) struct Request {
    pub(super) tokens: Vec<u32>,
    /// The number of the weights that compute it.
    pub(super) weights: u32,
    pub(super) adapter: Option<Adapter>,
    pub(super) salt: Option<&'static [u8]>,
    pub(super) media: Vec<Media>,
    pub(super) max_hit_tokens: Option<usize>,
}

impl Request {
    pub(super) fn prompt(&self) -> Prompt<'_> {
        let prompt = Prompt::new(&self.tokens).media(&self.media);
        let prompt = self.adapter.iter().fold(prompt, Prompt::adapter);
        let prompt = self.max_hit_tokens.into_iter().fold(prompt, Prompt::max_hit_tokens);
        self.salt.into_iter().fold(prompt, Prompt::salt)
    }

    pub(super) fn sort_media(&mut self) {
        self.media.sort_by_key(|m| {
            (
                m.span().start,
                m.span().end,
                m.digest().to_vec(),
                m.is_bidirectional(),
                m.encoder_tokens(),
            )
        });
    }

    /// The most tokens that any cache could serve.
    pub(super) fn longest_hit(&self, kv: &KvManager) -> usize {
        let computed = kv.index.shape.draft_depth.max(1) as usize;
        self.tokens.len().saturating_sub(computed).min(self.max_hit_tokens.unwrap_or(usize::MAX))
    }

    pub(super) fn splits_a_span(&self, len: usize) -> bool {
        self.media
            .iter()
            .any(|m| m.is_bidirectional() && m.span().start < len && len < m.span().end)
    }

    /// A digest of all that comes up to each of the first `len` tokens.
    pub(super) fn states(&self, len: usize) -> Vec<u64> {
        let mut content = digest((self.weights, &self.adapter, self.salt));
        let of_token = |(at, token): (usize, &u32)| {
            let media: Vec<_> =
                self.media.iter().filter(|media| media.span().contains(&at)).collect();
            content = digest((content, token, media));
            content
        };
        self.tokens[..len].iter().enumerate().map(of_token).collect()
    }

    /// What the first `len` slots must hold. Each depends on `depth` later tokens, as far as the
    /// step knows them, and the first `num_final` on all of them.
    pub(super) fn contents(&self, len: usize, depth: usize, num_final: usize) -> Vec<u64> {
        let states = self.states(self.tokens.len().min(len + depth));
        let last = |at: usize| if at < num_final { at + depth } else { (at + depth).min(len - 1) };
        (0..len).map(|at| states[last(at)].wrapping_add(at as u64)).collect()
    }

    /// What cross attention's slots must hold.
    pub(super) fn encoded(&self) -> Vec<u64> {
        let inputs = self.media.iter().filter(|media| media.encoder_tokens() > 0);
        let inputs = Vec::from_iter(inputs.map(|media| (media.digest(), media.encoder_tokens())));
        let len = inputs.iter().map(|(_, len)| len).sum();
        (0..len)
            .map(|at: usize| digest((self.weights, &self.adapter, self.salt, &inputs, at)))
            .collect()
    }
}
