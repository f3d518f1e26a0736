//! The core: it owns the memory, and turns token ids into more token ids. Start reading here.

use std::collections::HashMap;
use std::io::{self, Write};
use std::mem;
use std::path::Path;
use std::sync::mpsc::{Receiver, Sender};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use infermem::device::Stream;
use infermem::dtype::DType;
use infermem::pool::MemoryPool;
use infermem::wire::{Decoder, Encoder, Message, Tensor};
use infermem::{KvCache, KvLayout};

use crate::args::{Args, Graphs, Sampling};
use crate::batch::{Batch, Sizes};
use crate::blocks::warm_up;
use crate::checkpoint::Checkpoint;
use crate::config::Config;
use crate::device;
use crate::fingerprint::fingerprint;
use crate::forward::{Model, Runner};
use crate::handoff::{self, Exporter};
use crate::protocol::{NewRequest, Reply, StepOutput};
use crate::report::ActivationBytes;
use crate::scheduler::{Request, Running, Scheduler};
use crate::tiers::{self, TierReport};
use crate::weights::Weights;

const DEFAULT_KV_BYTES: usize = 1 << 30;
/// The longest sleep. A transfer that gets further ends it sooner, but a timeout needs the clock.
const TICK: Duration = Duration::from_millis(10);
const FLUSH_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Debug)]
pub struct Engine {
    pub model: Model,
    runner: Box<dyn Runner>,
    pub sampling: Sampling,
    pub stream: Stream,
    /// The name of the stream's GPU.
    pub gpu: Option<String>,
    cache: KvCache,
    #[cfg(feature = "zmq")]
    publisher: Option<infermem::events::Publisher>,
    exporter: Option<Exporter>,
    /// What another engine has prefilled, by request.
    imports: HashMap<usize, Message>,
    scheduler: Scheduler,
    encoder: Encoder,
    epoch: Instant,
}

impl Engine {
    pub fn load(dir: &Path, args: &Args, stream: Stream, gpu: Option<String>) -> Result<Self> {
        let Args { limits, sampling, ref events, .. } = *args;
        let (config, checkpoint) = (Config::load(dir)?, Checkpoint::open(dir)?);
        let device = stream.device();
        let mut pool = MemoryPool::new(device);
        let budget_mib = limits.weight_budget_mib;
        let weights = Weights::load(&checkpoint, &config, budget_mib, &mut pool, &stream)?;

        let Config { num_layers, heads, max_positions, .. } = config;
        let layout = KvLayout::new(num_layers, heads.num_kv, heads.dim, DType::F32)
            .with_block_size(limits.block_size);
        let builder = KvCache::builder(device, layout)
            .streams([stream.clone()])
            .prefix_cache(!limits.no_prefix_cache)
            .events(events.kv_events.is_some());
        let mut builder = match limits.kv_blocks {
            Some(num_blocks) => builder.num_blocks(num_blocks),
            None => builder.budget_bytes(DEFAULT_KV_BYTES),
        };
        if args.moves_kv() {
            builder = builder.fingerprint(&fingerprint(&checkpoint, &config, gpu.as_deref()));
        }
        let cache = tiers::attach(builder, &args.tiers)?
            .build()
            .context("cannot make the KV cache (see --kv-blocks and --host-tier-mib)")?;
        let mut kv = Vec::new();
        for layer in 0..num_layers {
            let [keys, values] = cache.tensors(0, layer) else { bail!("K and V must be apart") };
            kv.push([keys, values].map(|tensor| tensor.buffer().clone()));
        }
        if gpu.is_none() {
            kv.iter().flatten().try_for_each(|buffer| warm_up(buffer, &stream))?;
        }

        let capacity = Sizes {
            num_tokens: limits.max_step_tokens,
            num_sequences: limits.max_batch,
            table_width: max_positions.div_ceil(limits.block_size).min(cache.num_blocks()),
        };
        let has_fixed_width = args.graphs == Graphs::Capture;
        let batch = Batch::new(&mut pool, capacity, config.vocab_size, has_fixed_width)?;
        let scheduler = Scheduler::new(limits, config.eos_ids.clone());
        let model = Model { config, weights, kv, batch, is_greedy: sampling.is_greedy() };
        let runner = device::runner(&model, args, &mut pool, &stream)?;
        // The first request's time should not include the end of the uploads.
        stream.synchronize()?;
        #[cfg(feature = "zmq")]
        let publisher = crate::events::open(&cache, events)?;
        #[cfg(not(feature = "zmq"))]
        ensure!(events.kv_events.is_none(), "--kv-events needs a build with `--features zmq`");
        let exporter = args.export_kv.as_deref().map(Exporter::create).transpose()?;
        let imports = args.import_kv.as_deref().map(handoff::receive).transpose()?;
        let (encoder, epoch) = (Encoder::new(), Instant::now());
        Ok(Self {
            model,
            runner,
            sampling,
            stream,
            gpu,
            cache,
            #[cfg(feature = "zmq")]
            publisher,
            exporter,
            imports: imports.unwrap_or_default(),
            scheduler,
            encoder,
            epoch,
        })
    }

    /// Serves requests until the front end hangs up.
    pub fn serve(&mut self, requests: Receiver<Message>, replies: Sender<Message>) -> Result<()> {
        loop {
            let is_idle = self.is_idle();
            let arrival = match is_idle {
                true => requests.recv().ok(),
                false => requests.try_recv().ok(),
            };
            let outgoing = match arrival {
                Some(message) => self.receive(&message)?,
                None if is_idle => return Ok(()),
                None => Vec::from_iter(self.step()?),
            };
            if outgoing.into_iter().any(|message| replies.send(message).is_err()) {
                return Ok(());
            }
        }
    }

    /// Whether it can sleep until the next request. Transfers move only when the clock does.
    pub fn is_idle(&self) -> bool {
        self.scheduler.is_idle()
            && !self.cache.is_transferring()
            && self.exporter.as_ref().is_none_or(Exporter::is_idle)
    }

    /// Runs the model once, on whatever the scheduler picks, and returns the [`Reply`]. If all that
    /// could run is waiting for a transfer, it waits a moment instead.
    pub fn step(&mut self) -> Result<Option<Message>> {
        self.cache.advance(self.epoch.elapsed());
        if let Some(exporter) = &mut self.exporter {
            exporter.send(&mut self.cache)?;
        }
        self.scheduler.schedule(&mut self.cache)?;
        if self.scheduler.rows().next().is_none() {
            // Transfers have events too, and no step may follow.
            self.publish()?;
            if !self.is_idle() {
                self.cache.wait(TICK);
            }
            return Ok(None);
        }

        let sizes = self.model.batch.prepare(self.scheduler.rows(), &mut self.cache)?;
        self.runner.run(&mut self.model, sizes)?;
        let outcome = self.model.batch.download(sizes, self.sampling, &self.stream)?;
        let (progress, token_ids) = self.scheduler.complete(&mut self.cache, outcome)?;
        for Running { request, sequence, .. } in self.scheduler.take_finished() {
            if let Some(exporter) = self.exporter.as_mut().filter(|_| request.sample == 0) {
                exporter.add(request.id, &sequence, &mut self.cache)?;
            }
            self.cache.release(sequence)?;
        }
        self.publish()?;

        let token_ids = Tensor::from_vec(token_ids, &[progress.len()])?;
        let preemptions = mem::take(&mut self.scheduler.preemptions);
        let output =
            StepOutput { progress, token_ids, computed_tokens: sizes.num_tokens, preemptions };
        Ok(Some(self.encoder.encode(&Reply::Step(output))?))
    }

    /// Gives the tiers what they still lack, before the process exits, and tells what they did.
    pub fn finish(&mut self) -> Result<Vec<TierReport>> {
        if let Err(error) = self.cache.flush(FLUSH_TIMEOUT) {
            // It costs later runs some hits. This run's answers are as good as ever.
            let _ = writeln!(io::stderr(), "warning: {error}");
        }
        self.publish()?;
        Ok(self.cache.tier_stats().into_iter().map(TierReport::from).collect())
    }

    pub fn activation_bytes(&self) -> Result<ActivationBytes> {
        let unplanned = self.model.tally()?.activation_bytes;
        Ok(ActivationBytes { planned: self.runner.activation_bytes()?, unplanned })
    }

    fn publish(&mut self) -> Result<()> {
        #[cfg(feature = "zmq")]
        if let Some(publisher) = &mut self.publisher {
            publisher.publish(self.cache.drain_events())?;
        }
        Ok(())
    }

    /// Queues the requests in a message, and returns the refusals.
    fn receive(&mut self, message: &Message) -> Result<Vec<Message>> {
        let mut refusals = Vec::new();
        for NewRequest { id, prompt_ids, max_tokens } in Decoder::new().decode::<Vec<_>>(message)? {
            if let Err(error) = self.submit(id, prompt_ids.values()?.into_owned(), max_tokens) {
                refusals
                    .push(self.encoder.encode(&Reply::Refused { id, reason: error.to_string() })?);
            }
        }
        Ok(refusals)
    }

    /// Queues a request, unless it could never run to its end.
    pub fn submit(&mut self, id: usize, tokens: Vec<u32>, max_tokens: usize) -> Result<()> {
        let Config { vocab_size, max_positions, .. } = self.model.config;
        ensure!(!tokens.is_empty(), "the prompt is empty");
        if let Some(token) = tokens.iter().find(|&&token| token as usize >= vocab_size) {
            bail!("token id {token} is outside the vocabulary of {vocab_size}");
        }
        let max_tokens = if self.exporter.is_some() { 1 } else { max_tokens };
        let max_len = tokens.len().saturating_add(max_tokens);
        let wanted = format!("{} prompt tokens and up to {max_tokens} new ones", tokens.len());
        ensure!(max_len <= max_positions, "{wanted} exceed the model's context of {max_positions}");
        // The last token is never fed back, so it needs no slot.
        let (needed, total) =
            ((max_len - 1).div_ceil(self.cache.block_size()), self.cache.num_blocks());
        ensure!(
            needed <= total,
            "{wanted} need {needed} KV blocks, and the cache has {total}: \
             raise --kv-blocks or lower --max-tokens"
        );
        let num_forks = self.sampling.n - 1;
        self.scheduler.push(Request {
            id,
            sample: 0,
            num_forks,
            tokens,
            max_len,
            cached_tokens: None,
            import: self.imports.remove(&id),
        });
        Ok(())
    }
}
