//! A manager is driven at random, and the published events always give its contents.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use fastrand::Rng;
use infermem_events::{Batch, BlockHash, BlockHasher, ExtraKey, Form, Translator};
use infermem_kv::{
    Adapter, BlockKeys, EntryId, Event, Group, KvManager, Media, Medium, Prompt, Sequence,
};

use crate::BLOCK_SIZE;
use crate::subscriber::{Name, Subscriber};

#[derive(Clone, Debug, Default)]
struct Request {
    tokens: Vec<u32>,
    adapter: Option<Adapter>,
    salt: Option<Vec<u8>>,
    media: Vec<Media>,
    is_private: bool,
}

impl Request {
    /// Few enough kinds that they share prefixes and collide.
    fn draw(rng: &mut Rng) -> Self {
        let blocks = (0..rng.usize(2..7)).map(|_| [u32::from(rng.u8(..4) == 0); BLOCK_SIZE]);
        let tokens = blocks.flatten().chain([0]).collect();
        let adapter = rng.choice([None, None, Some(b"old"), Some(b"new")]).unwrap();
        let salt = rng.choice([None, None, None, Some(""), Some("tenant")]).unwrap();
        let spans = rng.choice([&[][..], &[], &[(2, 9)], &[(2, 8)], &[(1, 3), (3, 6)]]).unwrap();
        Self {
            tokens,
            adapter: adapter.map(|weights| Adapter::new("sql", weights)),
            salt: salt.map(Vec::from),
            media: spans.iter().map(|&(start, end)| Media::new(start..end, b"image")).collect(),
            is_private: false,
        }
    }

    fn prompt(&self) -> Prompt<'_> {
        let prompt = Prompt::new(&self.tokens).media(&self.media);
        let prompt = self.adapter.as_ref().map_or(prompt, |adapter| prompt.adapter(adapter));
        self.salt.as_ref().map_or(prompt, |salt| prompt.salt(salt))
    }

    fn extend(&mut self, tokens: &[u32], keys: Option<Arc<BlockKeys>>) {
        self.tokens.extend(tokens);
        let Some(keys) = keys else { return };
        self.is_private |=
            keys.adapter().is_none() && keys.salt().is_none() && keys.media().is_empty();
        self.adapter = self.adapter.take().or(keys.adapter().cloned());
        self.salt = self.salt.take().or(keys.salt().map(Vec::from));
        self.media.extend_from_slice(keys.media());
    }

    /// Worked out from the whole request, as vLLM does it.
    fn hashes(&self) -> Vec<BlockHash> {
        let (mut hasher, mut digests) = (BlockHasher::default(), Vec::new());
        for (index, tokens) in self.tokens.chunks_exact(BLOCK_SIZE).enumerate() {
            let (start, mut keys) = (index * BLOCK_SIZE, Vec::new());
            if self.adapter.is_some() {
                keys.push(ExtraKey::Lora { name: "sql".into(), path: "sql".into() });
            }
            for span in self.media.iter().map(Media::span) {
                if span.start < start + BLOCK_SIZE && start < span.end {
                    let offset_tokens = span.start as i64 - start as i64;
                    keys.push(ExtraKey::Media { id: "image".into(), offset_tokens });
                }
            }
            if index == 0 && self.salt.as_ref().is_some_and(|salt| !salt.is_empty()) {
                keys.push(ExtraKey::Salt("tenant".into()));
            }
            digests.push(hasher.hash(digests.last(), tokens, &keys));
        }
        digests.iter().map(|digest| BlockHash::Int(digest.to_u64())).collect()
    }
}

/// The index and the tiers, with a whole request for each entry and no counting of copies.
#[derive(Default)]
struct Contents {
    entries: HashMap<EntryId, (Request, Option<BlockHash>, BTreeSet<usize>)>,
    offloaded: HashMap<(Medium, u64), Name>,
}

impl Contents {
    fn apply(&mut self, event: Event, groups: &[Group]) {
        match event {
            Event::Stored { parent, entries, token_ids, mut keys, .. } => {
                let mut request = parent.map(|it| self.entries[&it].0.clone()).unwrap_or_default();
                for (entry, tokens) in entries.into_iter().zip(token_ids.chunks(BLOCK_SIZE)) {
                    request.extend(tokens, keys.take());
                    let hash = request.hashes().pop().filter(|_| !request.is_private);
                    let full = (0..groups.len()).filter(|&group| groups[group] == Group::Full);
                    self.entries.insert(entry, (request.clone(), hash, full.collect()));
                }
            }
            Event::Removed { entries, .. } => self.entries.retain(|it, _| !entries.contains(it)),
            Event::Filled { entry, group, .. } => {
                self.entries.get_mut(&entry).unwrap().2.insert(group);
            }
            Event::Emptied { entry, group, .. } => {
                self.entries.get_mut(&entry).unwrap().2.remove(&group);
            }
            Event::Offloaded { medium, blocks, .. } => {
                let name = if medium == Medium::Host { "CPU" } else { "STORAGE" };
                for block in blocks {
                    if let Some(hash) = self.entries[&block.entry].1.clone() {
                        self.offloaded
                            .insert((medium, block.tag), (name.into(), block.group, hash));
                    }
                }
            }
            Event::Dropped { medium, tags, .. } => {
                self.offloaded.retain(|(at, tag), _| *at != medium || !tags.contains(tag));
            }
            Event::Cleared => *self = Self::default(),
            other => panic!("{other:?}"),
        }
    }

    fn names(&self) -> Vec<Name> {
        let pool = self.entries.values().flat_map(|(_, hash, groups)| {
            groups.iter().filter_map(|&group| Some(("GPU".into(), group, hash.clone()?)))
        });
        pool.chain(self.offloaded.values().cloned()).collect()
    }
}

fn act(kv: &mut KvManager, running: &mut Vec<(Sequence, Vec<u32>)>, rng: &mut Rng) {
    let medium = rng.choice([Medium::Host, Medium::Disk, Medium::Remote]).unwrap();
    let index = rng.usize(..running.len().max(1));
    // A full pool or an impossible cut is refused, and changes nothing.
    match (rng.u8(..100), running.get(index)) {
        (0, _) if rng.u8(..4) == 0 => {
            running.drain(..).for_each(|(seq, _)| kv.release(seq).unwrap());
            kv.reset().unwrap();
        }
        (0..8, _) => {
            let tags = [(); 6].map(|()| rng.u64(..24));
            crate::save(kv, 6, &[medium], |at| tags[at % 6]);
        }
        (8..12, _) => kv.log_dropped(medium, (0..4).map(|_| rng.u64(..32))),
        (12..18, Some((seq, _))) => {
            let _ = kv.truncate(seq, rng.usize(..=kv.num_committed(seq).unwrap()));
        }
        (18..22, Some((seq, tokens))) if running.len() < 4 => {
            let fork = kv.fork(seq).map(|fork| (fork, tokens.clone()));
            running.extend(fork);
        }
        (22..34, Some(_)) => kv.release(running.swap_remove(index).0).unwrap(),
        (34..85, Some((seq, tokens))) => {
            let rest = tokens.iter().copied().chain(std::iter::repeat(0));
            let len = rng.choice([1, 4, 4, 8, 11]).unwrap();
            let new: Vec<_> = rest.skip(kv.num_committed(seq).unwrap()).take(len).collect();
            if kv.reserve(seq, len).is_ok() {
                let _ = kv.take_copies();
                kv.commit(seq, &new).unwrap();
            }
        }
        _ if running.len() < 4 => {
            let request = Request::draw(rng);
            running.extend(kv.admit(request.prompt()).map(|seq| (seq, request.tokens.clone())));
        }
        _ => {}
    }
}

#[test]
fn replaying_the_published_events_gives_the_caches_contents() {
    let window = Group::Window { window_tokens: 6 };
    let recurrent = Group::Recurrent { checkpoint_tokens: 8 };
    let models: [&[Group]; 4] =
        [&[Group::Full], &[window, Group::Full, Group::Full], &[Group::Full, recurrent], &[window]];
    let (mut num_duplicates, mut num_private, mut num_hits, mut num_offloaded) = (0, 0, 0, 0);
    for (seed, groups) in (0..8).zip(models.into_iter().cycle()) {
        let builder = KvManager::builder(24 * groups.len(), BLOCK_SIZE).groups(groups.to_vec());
        let mut kv = builder.events(true).num_tiers(1).build().unwrap();
        let (mut rng, mut running) = (Rng::with_seed(seed), Vec::new());
        let (mut translator, mut subscriber) = (Translator::new(&kv), Subscriber::default());
        let mut contents = Contents::default();
        for step in 0..500 {
            (0..rng.u8(1..4)).for_each(|_| act(&mut kv, &mut running, &mut rng));
            let events: Vec<_> = kv.drain_events().collect();
            let batch = Batch::new(translator.translate(events.clone()));
            let payload = batch.encode(rng.choice([Form::Maps, Form::Arrays]).unwrap()).unwrap();
            subscriber.apply(Batch::decode(payload).unwrap().events);

            events.into_iter().for_each(|event| contents.apply(event, groups));
            let names = contents.names();
            num_duplicates += names.len() - subscriber.blocks.len().min(names.len());
            assert_eq!(subscriber.blocks, BTreeSet::from_iter(names), "seed {seed}, step {step}");

            let num_public = contents.entries.values().filter(|entry| entry.1.is_some()).count();
            assert!(format!("{translator:?}").contains(&format!("num_blocks: {num_public},")));
            num_private += contents.entries.len() - num_public;
            num_offloaded += contents.offloaded.len();

            // The manager itself agrees: whatever it would hit has been published.
            let request = Request::draw(&mut rng);
            let hit_blocks = kv.probe(request.prompt()).unwrap() / BLOCK_SIZE;
            if let Some(last) = request.hashes()[..hit_blocks].last() {
                num_hits += 1;
                let has = |group| subscriber.blocks.contains(&("GPU".into(), group, last.clone()));
                assert!((0..groups.len()).all(has), "seed {seed}, step {step}");
            }
        }
    }
    let reached = [num_duplicates, num_private, num_hits, num_offloaded];
    assert!(reached.iter().all(|&count| count > 100), "{reached:?}");
}
