//! Whole sequences, swapped out and in or handed off.

use super::{Engine, Inbound, Kind, Request, Running, Slot, Waiting};
use crate::{KvError, Media, Prompt, transfer::Transcript};

/// A sequence that has been taken out.
#[derive(Clone)]
pub(super) struct Parked {
    transcript: Transcript,
    request: Request,
    is_private: bool,
    num_resets: usize,
    pub(super) blocks: Vec<Vec<Slot>>,
}

impl Engine {
    pub(super) fn park(&mut self, at: usize) {
        let is_private =
            |running: &Running| self.kv.sequences.get(&running.sequence).unwrap().keys.is_private();
        // Those are rare.
        let at = self.running.iter().position(is_private).unwrap_or(at);
        let is_private = is_private(&self.running[at]);
        let leased = self.attempt(|kv, running| kv.lease_sequence(&running[at].sequence));
        let Ok((transcript, lease)) = leased else { return };
        self.memory.copy(self.kv.pending_copies());
        let Running { request, prepared, .. } = &self.running[at];
        assert_eq!(transcript.tokens(), &request.tokens[..*prepared]);
        let (request, num_resets) = (request.clone(), self.transfers.num_resets);
        let parked = Parked { transcript, request, is_private, num_resets, blocks: Vec::new() };
        self.take_off(Kind::Park(lease, parked));
        if self.rng.bool() {
            self.release(at);
        }
    }

    pub(super) fn restore(&mut self, at: usize) {
        let Parked { mut transcript, mut request, is_private, num_resets, blocks } =
            self.transfers.parked[at].clone();
        let (end, mut is_stale) =
            (transcript.tokens().len(), num_resets < self.transfers.num_resets);
        if let Ok(media) = transcript.media()
            && end > 0
            && self.rng.bool()
        {
            let prompt = Prompt::new(transcript.tokens()).media(&media);
            let prompt = transcript.adapter().into_iter().fold(prompt, Prompt::adapter);
            let prompt = transcript.salt().into_iter().fold(prompt, Prompt::salt);
            (transcript, is_stale) = (self.kv.transcribe(prompt).unwrap(), false);
            self.see("hand-off", true);
        }
        assert_eq!(transcript.num_blocks(), blocks.len());
        request.tokens[end..].fill_with(|| self.rng.u32(..2));
        for media in request
            .media
            .iter_mut()
            .filter(|m| is_private && m.span().start >= end && m.encoder_tokens() == 0)
        {
            *media = Media::new(media.span(), &[self.rng.u8(..2)]);
        }
        request.sort_media();

        let outcome = self.attempt(|kv, _| kv.begin_restore(&transcript));
        assert_eq!(matches!(outcome, Err(KvError::Stale)), is_stale);
        let (sequence, load) = match outcome {
            Ok(restoring) => restoring,
            Err(KvError::Stale) => return self.see("stale", true),
            Err(error) => {
                let fits = blocks.len() <= self.kv.num_blocks();
                assert!(!fits || !matches!(error, KvError::StepTooLarge { .. }), "{error}");
                return self.check_refusal(&error);
            }
        };
        self.see("private restore", is_private);
        let (start, waiter) = (self.kv.num_committed(&sequence).unwrap(), sequence.id());
        let sources = load.blocks().iter().map(|&(index, _)| Some((0, blocks[index].clone())));
        let (sources, borrowed, names) = (sources.collect(), Vec::new(), Vec::new());
        let inbound =
            Inbound { waiter, request: request.clone(), sources, borrowed, names, start, end };
        self.take_off(Kind::Load(load, inbound));
        self.transfers.waiting.push(Waiting { sequence, request, wanted: None, num_tokens: start });
    }
}
