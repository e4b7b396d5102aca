//! The encoder of every block format: a search for the scales that leave the least squared error.
//!
//! ```text
//! for each group of a block: try a few real-valued scales, and keep the best
//! choose the block's scale from those of its groups
//! for each group: try the stored scales near its own, and keep the one that leaves the least error
//! ```
//!
//! Each value's error counts by the importance of its column.
//!
//! Sixteen rows are searched side by side in branch-free loops, which the compiler turns into the
//! vectors of whichever function inlines them.

use half::f16;

use super::spec::{LARGEST_POWER, MAX_BLOCK, MAX_GROUPS};
use super::{Block, LANES, Lanes, Levels, Scale, Spec, Subs, lanes};

const ZERO: Lanes = [0.0; LANES];

/// The importance of columns about which nothing is known.
pub const EVEN: &[f32] = &[1.0; MAX_BLOCK];

/// 1.5 * 2^23: a sum of this size has no bits left for a fraction.
const NO_FRACTION: f32 = 12_582_912.0;

#[inline(always)]
fn choose(condition: bool, yes: f32, no: f32) -> f32 {
    if condition { yes } else { no }
}

#[inline(always)]
pub fn clamp(value: f32, low: f32, high: f32) -> f32 {
    let value = choose(value > low, value, low);
    choose(value < high, value, high)
}

/// Rounds to the nearest integer, ties to even, below 2^22. It needs no rounding instruction.
#[inline(always)]
pub fn round(value: f32) -> f32 {
    value + NO_FRACTION - NO_FRACTION
}

/// `numerator / denominator`, or zero where that could overflow.
#[inline(always)]
pub fn ratio(numerator: f32, denominator: f32) -> f32 {
    choose(denominator.abs() > 1e-25, numerator / denominator, 0.0)
}

#[inline(always)]
fn to_f16(values: Lanes) -> Lanes {
    let limit = f16::MAX.to_f32_const();
    lanes!(i => f16::from_f32(clamp(values[i], -limit, limit)).to_f32())
}

/// The value of largest magnitude, with its sign.
#[inline(always)]
fn peak(values: &[Lanes]) -> Lanes {
    let mut peak = ZERO;
    for x in values {
        peak = lanes!(i => choose(x[i].abs() > peak[i].abs(), x[i], peak[i]));
    }
    peak
}

/// The lowest of `low` and the values, and the highest value.
#[inline(always)]
fn extremes(mut low: Lanes, values: &[Lanes]) -> (Lanes, Lanes) {
    let mut high = values[0];
    for x in values {
        low = lanes!(i => choose(x[i] < low[i], x[i], low[i]));
        high = lanes!(i => choose(x[i] > high[i], x[i], high[i]));
    }
    (low, high)
}

/// The lowest and highest level to use. -128 is left out, since some kernels negate levels.
#[inline(always)]
fn level_range(spec: &Spec) -> (f32, f32) {
    let (low, high) = spec.level_range();
    (low.max(-127) as f32, high as f32)
}

/// The nearest level to each target, or with `CODE` its code.
#[inline(always)]
fn nearest<const CODE: bool>(spec: &Spec, target: Lanes) -> Lanes {
    match spec.levels {
        Levels::Linear { offset } => {
            let (low, high) = level_range(spec);
            let level = lanes!(i => round(clamp(target[i], low, high)));
            if CODE { lanes!(i => level[i] + f32::from(offset)) } else { level }
        }
        Levels::Table(table) => {
            let lowest = if CODE { table.ascending[0].into() } else { spec.level_range().0 as f32 };
            let mut best = [lowest; LANES];
            for &[start, level, code] in table.rungs() {
                let rung = if CODE { code } else { level };
                best = lanes!(i => choose(target[i] > start, rung, best[i]));
            }
            best
        }
    }
}

/// Some neighbouring columns of sixteen rows.
#[derive(Clone, Copy)]
pub struct Columns<'a> {
    pub values: &'a [Lanes],
    /// At least one for each column. They are positive, and at most 1.
    pub importance: &'a [f32],
}

impl<'a> Columns<'a> {
    #[inline(always)]
    fn each(self) -> impl Iterator<Item = (&'a Lanes, &'a f32)> {
        self.values.iter().zip(self.importance)
    }

    #[inline(always)]
    fn groups(self, len: usize) -> impl Iterator<Item = Self> {
        let both = self.values.chunks(len).zip(self.importance.chunks(len));
        both.map(|(values, importance)| Self { values, importance })
    }
}

/// A map from levels to values: `scale * level - minimum`.
#[derive(Clone, Copy)]
pub struct Fit {
    scale: Lanes,
    minimum: Lanes,
}

impl Fit {
    const ZERO: Self = Self { scale: ZERO, minimum: ZERO };

    /// The code that is nearest to each target, and the value that it stands for.
    #[inline(always)]
    pub fn round(&self, spec: &Spec, targets: Lanes) -> ([u8; LANES], Lanes) {
        let levels = lanes!(i => (targets[i] + self.minimum[i]) * ratio(1.0, self.scale[i]));
        let (codes, levels) = (nearest::<true>(spec, levels), nearest::<false>(spec, levels));
        (codes.map(low_byte), lanes!(i => self.scale[i] * levels[i] - self.minimum[i]))
    }

    #[inline(always)]
    fn times(&self, other: &Self) -> Self {
        Self {
            scale: lanes!(i => self.scale[i] * other.scale[i]),
            minimum: lanes!(i => self.minimum[i] * other.minimum[i]),
        }
    }

    #[inline(always)]
    fn squared_error(&self, spec: &Spec, columns: Columns<'_>) -> Lanes {
        let inverse = lanes!(i => ratio(1.0, self.scale[i]));
        let mut error = ZERO;
        for (x, w) in columns.each() {
            let x = if spec.minimum { lanes!(i => x[i] + self.minimum[i]) } else { *x };
            let level = nearest::<false>(spec, lanes!(i => x[i] * inverse[i]));
            let miss = lanes!(i => x[i] - self.scale[i] * level[i]);
            error = lanes!(i => error[i] + w * miss[i] * miss[i]);
        }
        error
    }
}

/// In each lane, the fit with the lowest cost so far.
struct Best {
    fit: Fit,
    cost: Lanes,
}

impl Best {
    #[inline(always)]
    fn new(fit: Fit) -> Self {
        Self { fit, cost: [f32::INFINITY; LANES] }
    }

    #[inline(always)]
    fn offer(&mut self, fit: Fit, cost: Lanes) {
        let (old, lowest) = (self.fit, self.cost);
        self.fit.scale = lanes!(i => choose(cost[i] < lowest[i], fit.scale[i], old.scale[i]));
        self.fit.minimum = lanes!(i => choose(cost[i] < lowest[i], fit.minimum[i], old.minimum[i]));
        self.cost = lanes!(i => choose(cost[i] < lowest[i], cost[i], lowest[i]));
    }
}

/// Tries placing the peak at several levels, and refits the scale to the codes that each gives.
#[inline(always)]
fn fit_scale(spec: &Spec, columns: Columns<'_>) -> Fit {
    let (low, high) = level_range(spec);
    // Each run of trials is its first level, its stride and its length.
    let runs = match spec.levels {
        Levels::Table(_) => [(1.16 * low, -0.04 * low, 9), (1.16 * high, -0.04 * high, 9)],
        Levels::Linear { .. } if spec.bits <= 4 => [(low - 1.0, 0.25, 10), (high - 0.2, 0.4, 3)],
        Levels::Linear { .. } if spec.bits < 8 => [(low - 0.6, 0.3, 14), (0.0, 0.0, 0)],
        Levels::Linear { .. } => [(low, 0.7, 4), (0.0, 0.0, 0)],
    };
    let peak = peak(columns.values);
    let per_peak = lanes!(i => ratio(1.0, peak[i]));
    let mut best = Best::new(Fit::ZERO);
    for (first, stride, trials) in runs {
        for trial in 0..trials {
            let inverse = lanes!(i => (first + stride * trial as f32) * per_peak[i]);
            let (mut qx, mut qq) = (ZERO, ZERO);
            for (x, w) in columns.each() {
                let q = nearest::<false>(spec, lanes!(i => x[i] * inverse[i]));
                qx = lanes!(i => qx[i] + w * q[i] * x[i]);
                qq = lanes!(i => qq[i] + w * q[i] * q[i]);
            }
            let scale = lanes!(i => ratio(qx[i], qq[i]));
            // With many levels the error is too small a part of Σx² to be had by subtraction.
            let fit = Fit { scale, minimum: ZERO };
            let cost = match spec.bits {
                8 => fit.squared_error(spec, columns),
                _ => lanes!(i => -scale[i] * qx[i]),
            };
            best.offer(fit, cost);
        }
    }
    best.fit
}

/// As [`fit_scale`], moving both ends of the range. With sub-minimums, which are unsigned,
/// the minimum is never negative.
#[inline(always)]
fn fit_scale_and_minimum(spec: &Spec, columns: Columns<'_>) -> Fit {
    // How far the lowest value, and then the highest, may lie outside the levels. A whole level to
    // spare puts one midway, where weights that were ternary have their zero.
    const OVERHANGS: [f32; 4] = [-0.3, 0.0, 0.3, 0.6];
    const OVERHANGS_FROM_ZERO: [f32; 6] = [-1.0, -0.3, 0.0, 0.3, 0.6, 1.0];
    let (values, top) = (columns.values, level_range(spec).1);
    let (low, high) = extremes(if spec.subs.exist() { ZERO } else { values[0] }, values);
    let (mut count, mut sum) = (0.0, ZERO);
    let least = if spec.subs.exist() { 0.0 } else { f32::MIN };
    for (x, w) in columns.each() {
        (count, sum) = (count + w, lanes!(i => sum[i] + w * x[i]));
    }
    let per_span = lanes!(i => ratio(1.0, high[i] - low[i]));
    let mut best = Best::new(Fit::ZERO);
    for below in OVERHANGS {
        for above in if below == 0.0 { &OVERHANGS_FROM_ZERO[..] } else { &OVERHANGS } {
            let inverse = lanes!(i => (top + below + above) * per_span[i]);
            let (mut qx, mut qq, mut qs) = (ZERO, ZERO, ZERO);
            for (x, w) in columns.each() {
                let q = nearest::<false>(spec, lanes!(i => (x[i] - low[i]) * inverse[i] - below));
                qx = lanes!(i => qx[i] + w * q[i] * x[i]);
                qq = lanes!(i => qq[i] + w * q[i] * q[i]);
                qs = lanes!(i => qs[i] + w * q[i]);
            }
            let free =
                lanes!(i => ratio(count * qx[i] - qs[i] * sum[i], count * qq[i] - qs[i] * qs[i]));
            let minimum = lanes!(i => clamp((free[i] * qs[i] - sum[i]) / count, least, f32::MAX));
            let scale = lanes!(i => choose(minimum[i] > least, free[i], ratio(qx[i], qq[i])));
            best.offer(Fit { scale, minimum }, lanes!(i => minimum[i] * sum[i] - scale[i] * qx[i]));
        }
    }
    best.fit
}

#[inline(always)]
fn fit_group(spec: &Spec, columns: Columns<'_>) -> Fit {
    if spec.minimum { fit_scale_and_minimum(spec, columns) } else { fit_scale(spec, columns) }
}

/// The stored scale of a block that is one group.
#[inline(always)]
fn search_block_scale(spec: &Spec, columns: Columns<'_>) -> Fit {
    let (values, mut best) = (columns.values, Best::new(Fit::ZERO));
    if spec.scale == Scale::PowerOfTwo {
        // The peak lies between 8 and 16 times the first, and the highest level is 12.
        let peak = peak(values);
        let floor = lanes!(i => f32::from_bits(peak[i].to_bits() & 0x7f80_0000));
        // Errors are judged at a size whose square stays finite.
        let (mut scaled, unit) = ([ZERO; super::STEP], lanes!(i => ratio(1.0, floor[i])));
        for (scaled, x) in scaled.iter_mut().zip(values) {
            *scaled = lanes!(i => x[i] * unit[i]);
        }
        for factor in [0.125, 0.25] {
            let scale = lanes!(i => clamp(floor[i] * factor, f32::MIN_POSITIVE, LARGEST_POWER));
            let judged = Fit { scale: lanes!(i => scale[i] * unit[i]), minimum: ZERO };
            best.offer(
                Fit { scale, minimum: ZERO },
                judged.squared_error(spec, Columns { values: &scaled[..values.len()], ..columns }),
            );
        }
        return best.fit;
    }
    // The plain choice competes too, so the search can only gain on it.
    if spec.minimum {
        // Under a scale that underflows, the minimum alone can be worse than nothing.
        best.offer(Fit::ZERO, Fit::ZERO.squared_error(spec, columns));
    }
    for fit in [plain_fit(spec, values), fit_group(spec, columns)] {
        let minimum = if spec.minimum { to_f16(fit.minimum) } else { ZERO };
        let fit = Fit { scale: to_f16(fit.scale), minimum };
        best.offer(fit, fit.squared_error(spec, columns));
    }
    best.fit
}

/// The fit that puts the extreme values on the extreme levels.
#[inline(always)]
fn plain_fit(spec: &Spec, values: &[Lanes]) -> Fit {
    if !spec.minimum {
        let peak = peak(values);
        return Fit { scale: lanes!(i => peak[i] / level_range(spec).0), minimum: ZERO };
    }
    let (low, high) = extremes(values[0], values);
    Fit {
        scale: lanes!(i => (high[i] - low[i]) / level_range(spec).1),
        minimum: lanes!(i => -low[i]),
    }
}

/// The best [`Subs::HalvedE4M3`] for a group: they put its peak near one of the two top levels.
#[inline(always)]
fn search_float_sub_scale(spec: &Spec, columns: Columns<'_>) -> Fit {
    let (peak, mut best) = (peak(columns.values), Best::new(Fit::ZERO));
    for level in [12.0, 13.2, 11.0, 10.0, 8.6, 8.0, 7.4] {
        let ideal = lanes!(i => clamp(peak[i].abs() / level, 1.0 / 1024.0, Subs::LARGEST_FLOAT));
        let normal = lanes!(i => f32::from_bits((ideal[i].to_bits() + (1 << 19)) & 0xfff0_0000));
        let subnormal = lanes!(i => round(ideal[i] * 1024.0) / 1024.0);
        let scale = lanes!(i => choose(ideal[i] < 1.0 / 128.0, subnormal[i], normal[i]));
        let fit = Fit { scale, minimum: ZERO };
        best.offer(fit, fit.squared_error(spec, columns));
    }
    best.fit
}

/// The f16 unit in which `widest` reaches the largest of `ideals`.
#[inline(always)]
fn unit(ideals: &[Lanes], widest: f32) -> Lanes {
    let peak = peak(ideals);
    // Among the subnormals, rounding down could clip the largest groups or lose the whole block.
    let (normal, half_step) = (f16::MIN_POSITIVE.to_f32_const(), 2f32.powi(-25));
    let exact = lanes!(i => peak[i] / widest);
    let lift = lanes!(i => choose(exact[i].abs() < normal, half_step.copysign(exact[i]), 0.0));
    to_f16(lanes!(i => exact[i] + lift[i]))
}

/// The stored scale of a block, and in `subs` the sub-scales of its groups.
#[inline(always)]
fn search_sub_scales(spec: &Spec, range: (i8, i8), columns: Columns<'_>, subs: &mut [Fit]) -> Fit {
    let (low, high) = (f32::from(range.0), f32::from(range.1));
    let (mut scales, mut minimums) = ([ZERO; MAX_GROUPS], [ZERO; MAX_GROUPS]);
    for (group, columns) in columns.groups(spec.group).enumerate() {
        let ideal = fit_group(spec, columns);
        (scales[group], minimums[group]) = (ideal.scale, ideal.minimum);
    }
    let widest = if low < 0.0 { low } else { high };
    let minimum = if spec.minimum { unit(&minimums, high) } else { ZERO };
    let block = Fit { scale: unit(&scales, widest), minimum };

    let minimum_moves: &[f32] = if spec.minimum { &[0.0, -1.0, 1.0] } else { &[0.0] };
    for (group, columns) in columns.groups(spec.group).enumerate() {
        let scale = lanes!(i => round(ratio(scales[group][i], block.scale[i])));
        let minimum = lanes!(i => round(ratio(minimums[group][i], block.minimum[i])));
        let mut best = Best::new(Fit::ZERO);
        for scale_move in [0.0, -1.0, 1.0] {
            for minimum_move in minimum_moves {
                let sub = Fit {
                    scale: lanes!(i => clamp(scale[i] + scale_move, low, high)),
                    minimum: lanes!(i => clamp(minimum[i] + minimum_move, 0.0, high)),
                };
                best.offer(sub, block.times(&sub).squared_error(spec, columns));
            }
        }
        subs[group] = best.fit;
    }
    block
}

/// The fit of each group of a block.
pub type Fits = [Fit; MAX_GROUPS];

/// Stores the scales of one block of each of sixteen rows. The block may be short, and its values
/// must be within the format's limit.
#[inline(always)]
pub fn choose_scales(spec: &Spec, columns: Columns<'_>, blocks: &mut [Block; LANES]) -> Fits {
    let mut subs = [Fit { scale: [1.0; LANES], minimum: [1.0; LANES] }; MAX_GROUPS];
    let stored = match spec.subs.range() {
        Some(range) => search_sub_scales(spec, range, columns, &mut subs),
        None if spec.subs.exist() => {
            for (sub, columns) in subs.iter_mut().zip(columns.groups(spec.group)) {
                *sub = search_float_sub_scale(spec, columns);
            }
            Fit { scale: [1.0; LANES], minimum: ZERO }
        }
        None => search_block_scale(spec, columns),
    };
    for (lane, block) in blocks.iter_mut().enumerate() {
        block.scale = spec.scale.store(stored.scale[lane]);
        block.minimum = f16::from_f32(stored.minimum[lane]);
        for (group, sub) in subs[..spec.groups()].iter().enumerate() {
            block.sub_scales[group] = spec.subs.store(sub.scale[lane]);
            block.sub_minimums[group] = sub.minimum[lane] as i8;
        }
        block.codes[columns.values.len()..spec.block].fill(0);
    }
    for sub in &mut subs[..spec.groups()] {
        *sub = stored.times(sub);
    }
    subs
}

/// What [`choose_scales`] gave for these blocks.
pub fn fits_of(spec: &Spec, blocks: &[Block; LANES]) -> Fits {
    let (scales, mut fits) =
        (lanes!(i => spec.scale.value(blocks[i].scale)), [Fit::ZERO; MAX_GROUPS]);
    let minimums = if spec.minimum { lanes!(i => blocks[i].minimum.to_f32()) } else { ZERO };
    for (group, fit) in fits[..spec.groups()].iter_mut().enumerate() {
        fit.scale = lanes!(i => scales[i] * spec.subs.value(blocks[i].sub_scales[group]));
        fit.minimum = lanes!(i => minimums[i] * f32::from(blocks[i].sub_minimums[group]));
    }
    fits
}

/// Gives each value of a block its nearest code.
#[inline(always)]
pub fn choose_codes(spec: &Spec, values: &[Lanes], fits: &Fits, blocks: &mut [Block; LANES]) {
    for (group, (values, fit)) in values.chunks(spec.group).zip(fits).enumerate() {
        let inverse = lanes!(i => ratio(1.0, fit.scale[i]));
        for (index, x) in values.iter().enumerate() {
            let codes = nearest::<true>(spec, lanes!(i => (x[i] + fit.minimum[i]) * inverse[i]));
            for (block, code) in blocks.iter_mut().zip(codes) {
                block.codes[group * spec.group + index] = low_byte(code);
            }
        }
    }
}

/// Rounds as [`round`] does, and gives the two's complement low byte of the result.
#[inline(always)]
pub fn low_byte(value: f32) -> u8 {
    (value + NO_FRACTION).to_bits() as u8
}
