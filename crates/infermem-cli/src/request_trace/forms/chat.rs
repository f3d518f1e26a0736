//! A chat as the one text that a model would see.
//!
//! The template is a plain stand-in for the model's own. What matters is what all of them do: tools
//! come before the turns, and the prompt of a later turn starts with that of an earlier one.

use anyhow::{Result, ensure};

use super::BYTES_PER_TOKEN;
use crate::request_trace::{
    MAX_TOKENS,
    json::{Json, Object},
    prefix_tree::hash,
};

/// What an image, a sound or a file counts as, whatever the length of its URL or its base64.
pub const MEDIA_TOKENS: usize = 1024;

#[derive(Debug, Default)]
pub struct Chat {
    text: Vec<u8>,
    pub num_media: usize,
}

impl Chat {
    /// Starts with what `request` has outside its messages.
    pub fn new(request: &Object<'_>) -> Result<Self> {
        let mut chat = Self::default();
        if let Some(tools) = request.any(&["tools", "functions"])? {
            chat.push_json(tools)?;
        }
        if let Some(system) = request.any(&["system", "instructions"])? {
            chat.push_turn(b"system", Some(system))?;
        }
        Ok(chat)
    }

    pub fn is_empty(&self) -> bool {
        self.text.is_empty()
    }

    pub fn push_message(&mut self, message: Object<'_>) -> Result<()> {
        let Some(role) = message.get("role")? else {
            // The Responses API has calls and their results as items beside the messages.
            return self.push_object(message, "input");
        };
        self.push_turn(&role.text()?, message.get("content")?)?;
        let calls = message.any(&["tool_calls", "function_call"])?;
        calls.map_or(Ok(()), |calls| self.push_json(calls))
    }

    pub fn push_turn(&mut self, role: &[u8], content: Option<Json<'_>>) -> Result<()> {
        self.push_role(role)?;
        match content {
            Some(parts) if parts.is_list() => parts.for_each(|part| self.push_part(part)),
            Some(part) => self.push_part(part),
            None => Ok(()),
        }
    }

    /// Calls `read` with the prompt that asks for the assistant's next turn. An empty chat has none.
    pub fn with_prompt(&mut self, read: impl FnOnce(&[u8]) -> Result<()>) -> Result<()> {
        let len = self.text.len();
        if len > 0 {
            self.push_role(b"assistant")?;
        }
        read(&self.text)?;
        self.text.truncate(len);
        Ok(())
    }

    fn push_role(&mut self, role: &[u8]) -> Result<()> {
        [b"\n<", role, b">\n"].into_iter().try_for_each(|bytes| self.push(bytes))
    }

    fn push_part(&mut self, part: Json<'_>) -> Result<()> {
        if !part.is_object() {
            return self.push_json(part);
        }
        let fields = part.object()?;
        if let Some(text) = fields.get("text")? {
            return self.push_json(text);
        }
        let kind = fields.get("type")?.map_or("", Json::unquoted);
        if !["image", "audio", "video", "file", "document"].iter().any(|media| kind.contains(media))
        {
            return self.push_object(fields, part.name);
        }
        let mut alone = Self::default();
        alone.push_object(fields, part.name)?;
        let digest = hash(&alone.text).to_le_bytes();
        self.num_media += 1;
        self.push(&digest.repeat(MEDIA_TOKENS * BYTES_PER_TOKEN / digest.len()))
    }

    /// Writes any value, in a way that does not depend on spaces, escapes or the order of keys.
    fn push_json(&mut self, value: Json<'_>) -> Result<()> {
        if value.is_object() {
            self.push_object(value.object()?, value.name)
        } else if value.is_list() {
            value.for_each(|item| self.push_json(item).and_then(|()| self.push(b", ")))
        } else {
            self.push(&value.text()?)
        }
    }

    fn push_object(&mut self, object: Object<'_>, name: &'static str) -> Result<()> {
        self.push(b"{")?;
        for (key, value) in object.into_sorted(name) {
            [b"\"", &*key, b"\": "].into_iter().try_for_each(|bytes| self.push(bytes))?;
            self.push_json(value)?;
            self.push(b", ")?;
        }
        self.push(b"}")
    }

    fn push(&mut self, bytes: &[u8]) -> Result<()> {
        let num_tokens = (self.text.len() + bytes.len()).div_ceil(BYTES_PER_TOKEN);
        ensure!(num_tokens <= MAX_TOKENS, "the prompt has more than {MAX_TOKENS} tokens");
        self.text.extend_from_slice(bytes);
        Ok(())
    }
}
