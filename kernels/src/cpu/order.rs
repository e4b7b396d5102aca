//! Moves values between the order of a layer's inputs and that in which a weight stores them.

/// Writes a row in the stored order. `order` has each input's place.
#[inline]
pub fn arrange(order: &[u32], row: &[f32], out: &mut [f32]) {
    order.iter().zip(row).for_each(|(&place, &value)| out[place as usize] = value);
}

/// The inverse of [`arrange`], in place and for any number of rows.
pub fn restore(order: &[u32], rows: &mut [f32]) {
    let mut stored = vec![0.0; order.len()];
    for row in rows.chunks_exact_mut(order.len()) {
        stored.copy_from_slice(row);
        row.iter_mut().zip(order).for_each(|(value, &place)| *value = stored[place as usize]);
    }
}
