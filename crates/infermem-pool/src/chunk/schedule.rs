//! The cycle of steps, and how far ahead each streamed chunk is needed. It knows no device.

#[derive(Debug)]
pub(super) struct Schedule {
    /// For each step, its chunks, each once.
    steps: Vec<Vec<usize>>,
    /// For each chunk, its steps in rising order. There is at least one.
    uses: Vec<Vec<usize>>,
}

impl Schedule {
    /// `steps` must name every chunk below `num_chunks`.
    pub fn new(mut steps: Vec<Vec<usize>>, num_chunks: usize) -> Self {
        let mut uses = vec![Vec::new(); num_chunks];
        for (step, chunks) in steps.iter_mut().enumerate() {
            chunks.sort_unstable();
            chunks.dedup();
            chunks.iter().for_each(|&chunk| uses[chunk].push(step));
        }
        Self { steps, uses }
    }

    pub fn num_steps(&self) -> usize {
        self.steps.len()
    }

    /// The most chunks that any step uses.
    pub fn max_width(&self) -> usize {
        self.steps.iter().map(Vec::len).max().unwrap_or(0)
    }

    /// The chunks of a step. Steps past the last are those of the next pass.
    pub fn chunks(&self, step: usize) -> &[usize] {
        &self.steps[step % self.steps.len()]
    }

    /// How many steps after `step` the chunk is next used: 0 if `step` itself uses it.
    pub fn distance(&self, step: usize, chunk: usize) -> usize {
        let uses = &self.uses[chunk];
        let this_pass = uses.get(uses.partition_point(|&used| used < step)).copied();
        this_pass.unwrap_or(uses[0] + self.steps.len()) - step
    }
}
