//! How many tokens a hash id stands for, in a log that does not say.

use std::ops::RangeInclusive;

use anyhow::{Result, bail, ensure};

use super::{MAX_TOKENS, summary::Remarks};

/// That of Mooncake's own traces.
const USUAL: usize = 512;

/// The sizes that fit every prompt so far.
#[derive(Debug)]
pub struct IdSizes {
    /// If a prompt's last, partial block has an id.
    with_partial: RangeInclusive<usize>,
    /// If only whole blocks have one.
    without_partial: RangeInclusive<usize>,
}

impl Default for IdSizes {
    fn default() -> Self {
        Self { with_partial: 1..=MAX_TOKENS, without_partial: 1..=MAX_TOKENS }
    }
}

impl IdSizes {
    /// Keeps the sizes at which a prompt of `num_tokens`, which is not 0, has `num_ids`.
    pub fn narrow(&mut self, num_tokens: usize, num_ids: usize) -> Result<()> {
        ensure!(num_ids <= num_tokens, "{num_tokens} tokens cannot have {num_ids} `hash_ids`");
        let before = self.fitting();
        let keep = |sizes: &mut RangeInclusive<usize>, least: usize, most: Option<usize>| {
            *sizes = least.max(*sizes.start())..=most.unwrap_or(MAX_TOKENS).min(*sizes.end());
        };
        match num_ids {
            0 => keep(&mut self.with_partial, 1, Some(0)),
            _ => {
                let most = (num_tokens - 1).checked_div(num_ids - 1);
                keep(&mut self.with_partial, num_tokens.div_ceil(num_ids), most);
            }
        }
        let most = num_tokens.checked_div(num_ids);
        keep(&mut self.without_partial, num_tokens / (num_ids + 1) + 1, most);
        ensure!(
            !self.fitting().is_empty(),
            "{num_tokens} tokens cannot have {num_ids} `hash_ids`, since in the requests before an \
             id stands for {} tokens",
            describe(&before)
        );
        Ok(())
    }

    fn fitting(&self) -> RangeInclusive<usize> {
        let has_partial = !self.with_partial.is_empty();
        if has_partial { &self.with_partial } else { &self.without_partial }.clone()
    }

    /// Picks a size. `shared_tokens` tells how many tokens all the prompts share at a size: where
    /// that is the same for all that fit, the choice does not matter.
    pub fn choose(
        &self,
        shared_tokens: impl Fn(usize) -> usize,
        remarks: &mut Remarks,
    ) -> Result<usize> {
        // Prompts of one length fit both ways of counting, so one odd size is not certain yet.
        let has_power =
            |sizes: &RangeInclusive<usize>| sizes.contains(&sizes.start().next_power_of_two());
        let mut sizes = self.fitting();
        if sizes.start() == sizes.end() && !has_power(&sizes) && has_power(&self.without_partial) {
            sizes = *self.without_partial.start()..=*sizes.end();
        }
        let (least, most, fitting) = (*sizes.start(), *sizes.end(), describe(&sizes));
        let power = least.next_power_of_two();
        let likely = match sizes.contains(&USUAL) && !self.with_partial.is_empty() {
            true => Some(USUAL),
            false => (power <= most && most < 2 * power).then_some(power),
        };
        let size = likely.unwrap_or(least);
        let doubt = format!("fit {fitting} tokens for each hash id");
        if least == most {
            remarks.note(format!("By the prompts' lengths, a hash id stands for {size} tokens."));
        } else if shared_tokens(least) == shared_tokens(most) {
            remarks.note(format!("The prompts' lengths {doubt}, and all give the same hits."));
        } else if likely.is_some() {
            remarks.warn(format!(
                "The prompts' lengths {doubt}, and {size} was taken. --trace-block-size settles it."
            ));
        } else {
            bail!("the prompts' lengths {doubt}; say which with --trace-block-size");
        }
        Ok(size)
    }
}

fn describe(sizes: &RangeInclusive<usize>) -> String {
    match (*sizes.start(), *sizes.end()) {
        (least, most) if least == most => least.to_string(),
        (least, MAX_TOKENS) => format!("{least} or more"),
        (least, most) => format!("{least} to {most}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_sizes_kept_are_those_that_give_the_number_of_ids() {
        for num_tokens in 1..40usize {
            for num_ids in 0..=num_tokens {
                let mut sizes = IdSizes::default();
                _ = sizes.narrow(num_tokens, num_ids);
                for size in 1..50 {
                    assert_eq!(
                        sizes.with_partial.contains(&size),
                        num_tokens.div_ceil(size) == num_ids
                    );
                    assert_eq!(sizes.without_partial.contains(&size), num_tokens / size == num_ids);
                }
            }
        }
    }
}
