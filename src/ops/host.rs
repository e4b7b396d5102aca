//! Host memory for packed weights.

use core::ops::Range;

use burn::tensor::DType;
use burn_flex::{FlexTensor, Layout};
use burn_std::{Bytes, Shape};

const CACHE_LINE: usize = 64;

/// Lets `fill` write `words` words that start as zero, and makes them a tensor.
pub fn packed_words<E>(
    words: usize,
    fill: impl FnOnce(&mut [u8]) -> Result<(), E>,
) -> Result<FlexTensor, E> {
    let mut buffer = HostWords::new(words)
        .unwrap_or_else(|| panic!("there is no memory for {words} packed words"));
    fill(buffer.bytes_mut())?;
    Ok(buffer.into_tensor())
}

/// As [`packed_words`], where nothing can fail.
pub fn filled_words(words: usize, fill: impl FnOnce(&mut [u8])) -> FlexTensor {
    let Ok(words) = packed_words::<core::convert::Infallible>(words, |buffer| {
        fill(buffer);
        Ok(())
    });
    words
}

/// Words that start as zero, and on a cache line, since a vector load that crosses two costs double.
pub enum HostWords {
    #[cfg(target_os = "linux")]
    Pages(memmap2::MmapMut),
    /// Burn aligns to 16 bytes at most, so the words are a part of slightly more.
    Padded(Vec<u32>, Range<usize>),
}

impl HostWords {
    /// `None` if the system has no memory for them.
    pub fn new(words: usize) -> Option<Self> {
        #[cfg(target_os = "linux")]
        if let Some(pages) = huge_pages(4 * words) {
            return Some(Self::Pages(pages));
        }
        let padded: Vec<u32> = bytemuck::try_zeroed_vec(words + CACHE_LINE / 4 - 1).ok()?;
        let start = padded.as_ptr().addr().wrapping_neg() % CACHE_LINE / 4;
        Some(Self::Padded(padded, start..start + words))
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        match self {
            #[cfg(target_os = "linux")]
            Self::Pages(pages) => pages,
            Self::Padded(padded, part) => bytemuck::cast_slice_mut(&mut padded[part.clone()]),
        }
    }

    pub fn into_tensor(self) -> FlexTensor {
        let (part, bytes) = match self {
            #[cfg(target_os = "linux")]
            Self::Pages(pages) => (
                0..pages.len() / 4,
                Bytes::from_shared(
                    bytes::Bytes::from_owner(pages),
                    burn_std::AllocationProperty::Native,
                ),
            ),
            Self::Padded(padded, part) => (part, Bytes::from_elems(padded)),
        };
        FlexTensor::new(
            bytes,
            Layout::new(Shape::new([part.len()]), vec![1], part.start),
            DType::U32,
        )
    }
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
