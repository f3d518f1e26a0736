//! From counts of reuse to what a block is worth.
//!
//! The *hazard* of a class and an age bin is the chance that a block which has waited so far is
//! reused within the bin. There are too many classes to count each alone, so a hazard is a base
//! curve times one correction for each of the class's [levels](Class::levels). A correction is the
//! reuse seen over the reuse that the other factors predict, shrunk towards 1 while data is thin.

use std::time::Duration;

use super::{
    age::{self, Curve, NUM_BINS},
    class::{Class, NUM_CLASSES, NUM_FACTORS},
    warmup::Trust,
};

/// How much evidence, in releases, it takes to move an estimate halfway from its prior.
const BASE_STRENGTH: f32 = 10.0;
const TRAIT_STRENGTH: f32 = 3.0;
const CLASS_STRENGTH: f32 = 8.0;
/// A trait or class gets a shape over age of its own only beyond this many standard errors.
const NOISE_ERRORS: f32 = 1.0;
/// How much a bin borrows from its neighbour.
const BASE_SMOOTHING: f32 = 0.3;
const CORRECTION_SMOOTHING: f32 = 0.6;
/// Evidence fades to 1/e over this many marks.
const MEMORY_MARKS: f32 = 30_000.0;
/// The hazard assumed without evidence: that of the bin before times the decay, within bounds.
const FIRST_PRIOR: f32 = 0.02;
const PRIOR_DECAY: f32 = 0.8;
const LEAST_PRIOR: f32 = 0.005;
const MAX_HAZARD: f32 = 0.9;

#[derive(Debug)]
pub(super) struct Model {
    /// By class: blocks that were reused in each bin, and blocks that could have been.
    reused: Vec<Curve>,
    at_risk: Vec<Curve>,
    /// Releases seen and their weight, to give the weight of a typical one.
    num_releases: f32,
    total_weight: f32,
    base: Curve,
    /// By factor and level.
    corrections: [Vec<Curve>; NUM_FACTORS],
    /// By level of the factor being fitted: reuse seen, and reuse predicted.
    totals: Vec<[Curve; 2]>,
    /// By class.
    values: Vec<Curve>,
    outputs_return: bool,
}

impl Model {
    pub(super) fn new() -> Self {
        let num_levels = |factor: usize| {
            Class::all().filter_map(|class| class.levels()[factor]).max().unwrap_or(0) + 1
        };
        Self {
            reused: vec![[0.0; NUM_BINS]; NUM_CLASSES],
            at_risk: vec![[0.0; NUM_BINS]; NUM_CLASSES],
            num_releases: 1.0,
            total_weight: 1.0,
            base: [0.0; NUM_BINS],
            corrections: std::array::from_fn(|factor| vec![[1.0; NUM_BINS]; num_levels(factor)]),
            totals: vec![[[0.0; NUM_BINS]; 2]; NUM_CLASSES],
            values: vec![[0.0; NUM_BINS]; NUM_CLASSES],
            outputs_return: true,
        }
    }

    #[inline]
    pub(super) fn observe(&mut self, class: Class, bin: usize, reused: f32, at_risk: f32) {
        self.reused[class.index()][bin] += reused;
        self.at_risk[class.index()][bin] += at_risk;
        if bin == 0 {
            self.num_releases += 1.0;
            self.total_weight += at_risk;
        }
    }

    /// Expected hits for each second of staying, over the best horizon.
    #[inline]
    pub(super) fn value(&self, class: Class, age: Duration) -> f32 {
        self.values.get(class.index()).map_or(0.0, |curve| age::interpolate(curve, age))
    }

    pub(super) fn outputs_return(&self) -> bool {
        self.outputs_return
    }

    /// Takes the fit one round further, and fades the counts by `num_marks` worth of age.
    pub(super) fn fit(&mut self, num_marks: u64, trust: Trust) {
        let release = self.total_weight / self.num_releases;
        self.fit_base(release);
        for factor in 0..NUM_FACTORS {
            self.fit_factor(factor, release);
        }
        let common = self.common_value();
        for class in Class::all() {
            self.values[class.index()] = match trust {
                Trust::Nothing => [0.0; NUM_BINS],
                Trust::Kinds if class.is_conversation() => common,
                Trust::Kinds | Trust::Classes => hit_density(&self.hazard(class)),
            };
        }
        let [conversations, outputs] =
            [0, 1].map(|kind| self.corrections[0][kind].iter().sum::<f32>());
        self.outputs_return = outputs > 0.5 * conversations;

        let fade = 1.0 - num_marks as f32 / MEMORY_MARKS;
        let counts = self.reused.iter_mut().chain(&mut self.at_risk).flatten();
        for count in counts.chain([&mut self.num_releases, &mut self.total_weight]) {
            // The floor keeps long-faded counts from becoming subnormal, and so slow.
            *count = (*count * fade).max(1e-20);
        }
    }

    /// What a conversation of any class is worth, made never to rise with age, so that the oldest
    /// goes first.
    fn common_value(&self) -> Curve {
        let mut least = f32::INFINITY;
        hit_density(&zip(self.base, &self.corrections[0][0], |a, b| a * b)).map(|value| {
            least = least.min(value);
            least
        })
    }

    /// Where there is no data yet, each bin takes after the one before. Bins widen, so that is a
    /// value that falls with age, as under LRU.
    fn fit_base(&mut self, release: f32) {
        let total = |curves: &[Curve]| {
            smooth(
                curves.iter().fold([0.0; NUM_BINS], |sum, curve| zip(sum, curve, |a, b| a + b)),
                BASE_SMOOTHING,
            )
        };
        let (reused, at_risk) = (total(&self.reused), total(&self.at_risk));
        let (mut prior, strength) = (FIRST_PRIOR, BASE_STRENGTH * release);
        for bin in 0..NUM_BINS {
            self.base[bin] = (reused[bin] + strength * prior) / (at_risk[bin] + strength);
            prior = (self.base[bin] * PRIOR_DECAY).max(LEAST_PRIOR);
        }
    }

    fn fit_factor(&mut self, factor: usize, release: f32) {
        let strength = if factor + 1 == NUM_FACTORS { CLASS_STRENGTH } else { TRAIT_STRENGTH };
        let strength = strength * release;
        // The first factor is the kind of block, and kinds come back at quite different ages.
        let noise_errors = if factor == 0 { 0.0 } else { NOISE_ERRORS };
        self.corrections[factor].fill([1.0; NUM_BINS]);
        self.totals.fill([[0.0; NUM_BINS]; 2]);
        for class in Class::all() {
            if let Some(level) = class.levels()[factor] {
                let expected = zip(self.hazard(class), &self.at_risk[class.index()], |h, n| h * n);
                let [seen, predicted] = &mut self.totals[level];
                *seen = zip(*seen, &self.reused[class.index()], |a, b| a + b);
                *predicted = zip(*predicted, &expected, |a, b| a + b);
            }
        }
        for (correction, &[seen, predicted]) in
            self.corrections[factor].iter_mut().zip(&self.totals)
        {
            let overall =
                (seen.iter().sum::<f32>() + strength) / (predicted.iter().sum::<f32>() + strength);
            let [seen, predicted] =
                [seen, predicted].map(|curve| smooth(curve, CORRECTION_SMOOTHING));
            *correction = zip(seen, &predicted, |seen, predicted| {
                // Returns are counts of releases, so their variance is their mean.
                let expected = predicted * overall;
                let noise = noise_errors * (expected * release).sqrt();
                let excess = seen - expected;
                overall + (excess - excess.min(noise).max(-noise)) / (predicted + strength)
            });
        }
    }

    fn hazard(&self, class: Class) -> Curve {
        let corrections = class
            .levels()
            .into_iter()
            .zip(&self.corrections)
            .filter_map(|(level, curves)| Some(&curves[level?]));
        corrections.fold(self.base, |hazard, correction| zip(hazard, correction, |a, b| a * b))
    }
}

#[inline]
fn zip(mut a: Curve, b: &Curve, combine: impl Fn(f32, f32) -> f32) -> Curve {
    a.iter_mut().zip(b).for_each(|(a, &b)| *a = combine(*a, b));
    a
}

/// Adds to each bin its neighbours, weighted by `decay` for each bin of distance.
fn smooth(curve: Curve, decay: f32) -> Curve {
    let (mut out, mut before, mut after) = (curve, 0.0, 0.0);
    for (forward, backward) in (0..NUM_BINS).zip((0..NUM_BINS).rev()) {
        out[forward] += before;
        out[backward] += after;
        (before, after) = (decay * (before + curve[forward]), decay * (after + curve[backward]));
    }
    out
}

/// For each age, the best ratio over all horizons of expected hits to expected seconds resident.
///
/// The best horizon from a bin takes in the following stretches for as long as they raise its
/// ratio, so one pass from the end finds them all.
fn hit_density(hazard: &Curve) -> Curve {
    let (mut hits, mut seconds, mut waiting) = ([0.0; NUM_BINS], [0.0; NUM_BINS], 1.0);
    for bin in 0..NUM_BINS {
        let hazard = f64::from(hazard[bin].min(MAX_HAZARD));
        let width = f64::from(age::start_of(bin + 1) - age::start_of(bin));
        (hits[bin], seconds[bin]) = (waiting * hazard, waiting * width * (1.0 - hazard / 2.0));
        waiting *= 1.0 - hazard;
    }
    let mut horizon = [0; NUM_BINS];
    for bin in (0..NUM_BINS).rev() {
        let mut next = bin + 1;
        while next < NUM_BINS && hits[next] * seconds[bin] > hits[bin] * seconds[next] {
            (hits[bin], seconds[bin]) = (hits[bin] + hits[next], seconds[bin] + seconds[next]);
            next = horizon[next];
        }
        horizon[bin] = next;
    }
    std::array::from_fn(|bin| (hits[bin] / seconds[bin]) as f32)
}
