//! The wire message of a hand-off.

use bytes::Bytes;
use infermem_dtype::DType;
use infermem_kv::transfer::{BlockLayout, Transcript};
use infermem_kv::{Adapter, KvError, KvManager, Media, Prompt};
use infermem_wire::{Decoder, Encoder, Message, Tensor};
use serde::{Deserialize, Serialize};

use crate::{Checksum, Namespace, TierConfig, TransferError};

const FORMAT: u32 = 1;
/// The most of a peer's value that an error repeats.
const MAX_QUOTED_CHARS: usize = 200;
/// The kind of a span that is neither bidirectional nor encoded.
const PLAIN_MEDIA: (bool, usize) = (false, 0);

#[derive(Deserialize)]
struct Version {
    infermem_handoff: u32,
}

#[derive(Serialize, Deserialize)]
struct Envelope {
    infermem_handoff: u32,
    header: Header,
    /// Of the header. Each block's checksum depends on it too.
    digest: Bytes,
    checksums: Bytes,
    blocks: Tensor,
}

/// Everything about the sequence but its blocks.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Header {
    fingerprint: Bytes,
    layout: Vec<(String, String)>,
    pub(crate) tokens: Vec<u32>,
    adapter: Option<(String, Bytes)>,
    salt: Option<Bytes>,
    media: Vec<(usize, usize, Bytes)>,
    /// For each span, whether it is bidirectional, and its encoder's tokens. It is left out if all
    /// are plain, so that any reader of format 1 takes such a message.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    media_kinds: Vec<(bool, usize)>,
}

impl Header {
    pub(crate) fn new(config: &TierConfig, transcript: &Transcript) -> Result<Self, TransferError> {
        let fingerprint = config.fingerprint.as_ref().ok_or(TransferError::NoFingerprint)?;
        if transcript.tokens().is_empty() {
            return Err(KvError::EmptyPrompt.into());
        }
        let bytes = Bytes::copy_from_slice;
        let span = |media: &Media| (media.span().start, media.span().end, bytes(media.digest()));
        let media = transcript.media()?;
        let kind = |media: &Media| (media.is_bidirectional(), media.encoder_tokens());
        let mut media_kinds = Vec::from_iter(media.iter().map(kind));
        if media_kinds.iter().all(|&kind| kind == PLAIN_MEDIA) {
            media_kinds.clear();
        }
        Ok(Self {
            fingerprint: bytes(fingerprint),
            layout: config
                .describe(&*config.layout)
                .into_iter()
                .map(|(name, value)| (name.to_owned(), value))
                .collect(),
            tokens: transcript.tokens().to_vec(),
            adapter: transcript
                .adapter()
                .map(|adapter| (adapter.name().to_owned(), bytes(adapter.digest()))),
            salt: transcript.salt().map(bytes),
            media: media.iter().map(span).collect(),
            media_kinds,
        })
    }

    pub(crate) fn transcript(&self, manager: &KvManager) -> Result<Transcript, KvError> {
        let adapter = self.adapter.as_ref().map(|(name, digest)| Adapter::new(name, digest));
        let span = |(index, (start, end, digest)): (usize, &(usize, usize, Bytes))| {
            let (is_bidirectional, encoder_tokens) =
                self.media_kinds.get(index).copied().unwrap_or(PLAIN_MEDIA);
            let media = Media::new(*start..*end, digest).encoded(encoder_tokens);
            if is_bidirectional { media.bidirectional() } else { media }
        };
        let media = Vec::from_iter(self.media.iter().enumerate().map(span));
        let prompt = adapter.iter().fold(Prompt::new(&self.tokens).media(&media), Prompt::adapter);
        manager.transcribe(self.salt.as_deref().into_iter().fold(prompt, Prompt::salt))
    }

    /// The number of ranks that the exporter says that it has.
    pub(crate) fn num_ranks(&self) -> Option<usize> {
        self.layout.iter().find(|(name, _)| name == "num_shards")?.1.parse().ok()
    }

    /// That of the keys under which the blocks are checksummed.
    pub(crate) fn namespace(&self) -> Namespace {
        let tokens = Vec::from_iter(self.tokens.iter().flat_map(|token| token.to_le_bytes()));
        let ends = self.media.iter().flat_map(|&(start, end, _)| [start, end]);
        let spans = Vec::from_iter(ends.flat_map(|at| (at as u64).to_le_bytes()));
        let numbers = self.media_kinds.iter().flat_map(|&(flag, tokens)| [flag.into(), tokens]);
        let kinds = Vec::from_iter(numbers.flat_map(|number| (number as u64).to_le_bytes()));
        let mut parts: Vec<&[u8]> = vec![b"hand-off", &self.fingerprint, &tokens, &spans];
        parts.extend(self.media.iter().map(|(.., digest)| &digest[..]));
        parts.extend(
            self.adapter
                .iter()
                .flat_map(|(name, digest)| [&b"adapter"[..], name.as_bytes(), digest]),
        );
        parts.extend(self.salt.iter().flat_map(|salt| [&b"salt"[..], salt]));
        if !kinds.is_empty() {
            parts.extend([&b"media kinds"[..], &kinds]);
        }
        Namespace::new(parts)
    }

    fn digest(&self) -> Bytes {
        Bytes::copy_from_slice(self.namespace().as_bytes())
    }

    /// Checks that the exporter has this config's model, in this `layout`.
    pub(crate) fn check(
        &self,
        config: &TierConfig,
        layout: &dyn BlockLayout,
    ) -> Result<(), TransferError> {
        let different = |field, ours: &str, theirs: &str| {
            // Values that agree for longer than a quotation are quoted from where they part.
            let same = ours.chars().zip(theirs.chars()).take_while(|(a, b)| a == b).count();
            let (dots, skipped) = if same < MAX_QUOTED_CHARS { ("", 0) } else { ("…", same) };
            let quote = |value: &str| {
                dots.chars().chain(value.chars().skip(skipped).take(MAX_QUOTED_CHARS)).collect()
            };
            let [ours, theirs] = [ours, theirs].map(quote);
            Err(TransferError::Different { field, ours, theirs })
        };
        let fingerprint = config.fingerprint.as_ref().ok_or(TransferError::NoFingerprint)?;
        let layout = config.describe(layout);
        for (index, (name, ours)) in layout.iter().enumerate() {
            let theirs = self.layout.get(index).filter(|(other, _)| other == name);
            let (_, theirs) = theirs.ok_or(TransferError::Damaged { part: "layout" })?;
            if ours != theirs {
                return different(name, ours, theirs);
            }
        }
        if self.layout.len() > layout.len() {
            return Err(TransferError::Damaged { part: "layout" });
        }
        if fingerprint[..] != self.fingerprint {
            return different("fingerprint", &spell(fingerprint), &spell(&self.fingerprint));
        }
        Ok(())
    }
}

/// As text if it is text, and otherwise in hexadecimal.
fn spell(bytes: &[u8]) -> String {
    let hex = |_| bytes.iter().map(|byte| format!("{byte:02x}")).collect();
    std::str::from_utf8(bytes).map_or_else(hex, str::to_owned)
}

pub(crate) fn encode(
    header: Header,
    bytes: Bytes,
    checksums: &[Checksum],
) -> Result<Message, TransferError> {
    let shape = [checksums.len(), bytes.len() / checksums.len().max(1)];
    let envelope = Envelope {
        infermem_handoff: FORMAT,
        digest: header.digest(),
        header,
        checksums: Bytes::copy_from_slice(checksums.as_flattened()),
        blocks: Tensor::from_bytes(DType::U8, &shape, bytes)?,
    };
    Ok(Encoder::new().encode(&envelope)?)
}

/// Reads a message, whose header is still to be [checked](Header::check).
pub(crate) fn decode(message: &[Bytes]) -> Result<(Header, Bytes, Vec<Checksum>), TransferError> {
    let Version { infermem_handoff: format } = Decoder::new().decode(message)?;
    if format != FORMAT {
        let (ours, theirs) = (FORMAT.to_string(), format.to_string());
        return Err(TransferError::Different { field: "hand-off format", ours, theirs });
    }
    let Envelope { header, digest, checksums, blocks, .. } = Decoder::new().decode(message)?;
    if header.digest() != digest {
        return Err(TransferError::Damaged { part: "header" });
    }
    let (checksums, []) = checksums.as_chunks() else {
        return Err(TransferError::Damaged { part: "checksums" });
    };
    Ok((header, blocks.to_bytes()?, checksums.to_vec()))
}
