//! Host memory for packed weights.

use burn::tensor::DType;
use burn_flex::{FlexTensor, Layout};
use burn_std::{Bytes, Shape};

const CACHE_LINE: usize = 64;

/// Lets `fill` write `words` words that start as zero, and makes them a tensor.
///
/// They start on a cache line, since a vector load that crosses two costs double.
pub fn packed_words<E>(
    words: usize,
    fill: impl FnOnce(&mut [u8]) -> Result<(), E>,
) -> Result<FlexTensor, E> {
    #[cfg(target_os = "linux")]
    if let Some(mut pages) = huge_pages(4 * words) {
        fill(&mut pages)?;
        let bytes = Bytes::from_shared(
            bytes::Bytes::from_owner(pages),
            burn_std::AllocationProperty::Native,
        );
        return Ok(FlexTensor::new(bytes, Layout::contiguous(Shape::new([words])), DType::U32));
    }

    // Burn aligns to 16 bytes at most, so the tensor is a view into a slightly longer buffer.
    let mut padded = vec![0u32; words + CACHE_LINE / 4 - 1];
    let start = padded.as_ptr().addr().wrapping_neg() % CACHE_LINE / 4;
    fill(bytemuck::cast_slice_mut(&mut padded[start..][..words]))?;
    let layout = Layout::new(Shape::new([words]), vec![1], start);
    Ok(FlexTensor::new(Bytes::from_elems(padded), layout, DType::U32))
}

/// As [`packed_words`], where nothing can fail.
pub fn filled_words(words: usize, fill: impl FnOnce(&mut [u8])) -> FlexTensor {
    let Ok(words) = packed_words::<core::convert::Infallible>(words, |buffer| {
        fill(buffer);
        Ok(())
    });
    words
}

/// Memory that the kernel may back with huge pages, which spare a streaming read its page walks.
#[cfg(target_os = "linux")]
fn huge_pages(len: usize) -> Option<memmap2::MmapMut> {
    const HUGE_PAGE: usize = 2 << 20;
    if len < 2 * HUGE_PAGE {
        return None;
    }
    let pages = memmap2::MmapMut::map_anon(len).ok()?;
    // Only a hint: small pages serve as well where it is refused.
    let _ = pages.advise(memmap2::Advice::HugePage);
    Some(pages)
}

/// The bytes of a tensor that [`packed_words`] made, or of a copy of one.
pub fn as_bytes(words: &FlexTensor) -> &[u8] {
    let (start, end) = words.layout().contiguous_offsets().expect("packed words are contiguous");
    &words.bytes()[4 * start..4 * end]
}
