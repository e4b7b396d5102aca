//! The one list of formats.

use burn_std::quantization::QuantScheme;

use super::{Absmax, Grouped, Trellis};
use crate::format::rotated::Rotated;

/// A format, by its family. The formats of one family share a memory layout and kernels.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub enum Family {
    Block(BlockFormat),
    Codebook(CodebookFormat),
    Absmax(Absmax),
    Grouped(Grouped),
    Rotated(Rotated),
    Scheme(QuantScheme),
    Plain(PlainFormat),
}

/// Declares a family's enum, and a macro that names the codec type of one of its members.
macro_rules! family {
    ($d:tt $family:ident, $with_codec:ident: $($name:ident)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[allow(non_camel_case_types, missing_docs)]
        pub enum $family {
            $($name,)*
        }

        impl From<$family> for Format {
            fn from(format: $family) -> Self {
                match format {
                    $($family::$name => Self::$name,)*
                }
            }
        }

        #[doc(hidden)]
        #[macro_export]
        macro_rules! $with_codec {
            ($d format:expr, $d codec:ident => $d body:expr) => {
                match $d format {
                    $($crate::format::$family::$name => {
                        type $d codec = $crate::format::codecs::$name;
                        $d body
                    })*
                }
            };
        }
        pub use $with_codec;
    };
}

macro_rules! formats {
    (
        block { $($(#[$block_doc:meta])* $block:ident = $block_id:literal,)* }
        codebook { $($(#[$codebook_doc:meta])* $codebook:ident = $codebook_id:literal,)* }
        codebook_outside_gguf { $($(#[$other_doc:meta])* $other:ident,)* }
        plain { $($(#[$plain_doc:meta])* $plain:ident = $plain_id:literal,)* }
    ) => {
        /// How the values of a tensor are stored.
        ///
        /// The formats in capitals and their bytes are those of GGUF, and their blocks run along a
        /// tensor's last axis. An axis that the block does not divide ends in a short block.
        ///
        /// ```
        /// # use burn_quant_kernels as burn_quant;
        /// use burn_quant::Format;
        ///
        /// let format: Format = "q4_k".parse()?;
        /// assert_eq!(format, Format::Q4_K);
        /// assert_eq!(format.bits_per_weight(), 4.5);
        /// # Ok::<(), burn_quant::Error>(())
        /// ```
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[allow(non_camel_case_types)]
        #[non_exhaustive]
        pub enum Format {
            $($(#[$block_doc])* $block,)*
            $($(#[$codebook_doc])* $codebook,)*
            $($(#[$other_doc])* $other,)*
            $($(#[$plain_doc])* $plain,)*
            /// NF4, FP4 or FP8, with their options.
            Absmax(Absmax),
            /// One of Burn's own schemes, whose blocks may run along any axes.
            ///
            /// As text it is the value type and any of `:block=2x16`, `:scale=f16`, `:global=f32`
            /// and `:store=native`, `:store=u32@AXIS` or `:store=packed@AXIS`.
            Scheme(QuantScheme),
            /// Integer or FP8 codes in groups, as other tools' checkpoints have them.
            Grouped(Grouped),
            /// Eight bits a weight, with scaled and rotated inputs, so that integer sums run along
            /// whole rows. It is the fastest format for convolutions and encoders on a CPU.
            Rotated8,
            /// Two to six bits a weight, which lose the least for their size.
            Trellis(Trellis),
        }

        impl Format {
            /// Every format that GGUF files can hold.
            pub const GGUF: &[Format] = &[$(Self::$block,)* $(Self::$codebook,)* $(Self::$plain,)*];

            /// The 8-bit floats that only safetensors files hold.
            #[doc(hidden)]
            pub const OUTSIDE_GGUF: &[Format] = &[$(Self::$other,)*];

            /// The number by which GGUF files name the format.
            #[doc(hidden)]
            pub fn gguf_id(self) -> Option<u32> {
                match self {
                    $(Self::$block => Some($block_id),)*
                    $(Self::$codebook => Some($codebook_id),)*
                    $(Self::$plain => Some($plain_id),)*
                    _ => None,
                }
            }

            #[doc(hidden)]
            pub fn family(self) -> Family {
                match self {
                    $(Self::$block => Family::Block(BlockFormat::$block),)*
                    $(Self::$plain => Family::Plain(PlainFormat::$plain),)*
                    $(Self::$codebook => Family::Codebook(CodebookFormat::$codebook),)*
                    $(Self::$other => Family::Codebook(CodebookFormat::$other),)*
                    Self::Absmax(format) => Family::Absmax(format),
                    Self::Grouped(format) => Family::Grouped(format),
                    Self::Rotated8 => Family::Rotated(Rotated::Bytes),
                    Self::Trellis(format) => Family::Rotated(Rotated::Trellis(format)),
                    Self::Scheme(scheme) => Family::Scheme(scheme),
                }
            }
        }

        family!($ BlockFormat, with_block_codec: $($block)*);
        family!($ CodebookFormat, with_codebook_codec: $($codebook)* $($other)*);
        family!($ PlainFormat, with_plain_codec: $($plain)*);
    };
}

formats! {
    block {
        /// 4.5 bits a weight: 32 evenly spaced 4-bit codes share a scale.
        Q4_0 = 2,
        /// 5 bits a weight: as `Q4_0`, with a minimum.
        Q4_1 = 3,
        /// 5.5 bits a weight: 32 evenly spaced 5-bit codes share a scale.
        Q5_0 = 6,
        /// 6 bits a weight: as `Q5_0`, with a minimum.
        Q5_1 = 7,
        /// 8.5 bits a weight: 32 evenly spaced 8-bit codes share a scale.
        Q8_0 = 8,
        /// 2.625 bits a weight: blocks of 256 with a 4-bit scale and minimum for each 16 codes.
        Q2_K = 10,
        /// 3.4375 bits a weight: blocks of 256 with a 6-bit scale for each 16 codes.
        Q3_K = 11,
        /// 4.5 bits a weight: blocks of 256 with a 6-bit scale and minimum for each 32 codes.
        Q4_K = 12,
        /// 5.5 bits a weight: as `Q4_K`, with 5-bit codes.
        Q5_K = 13,
        /// 6.5625 bits a weight: blocks of 256 with an 8-bit scale for each 16 codes.
        Q6_K = 14,
        /// 4.5 bits a weight: 32 codes into a table that is denser near zero share a scale.
        IQ4_NL = 20,
        /// 4.25 bits a weight: the table of `IQ4_NL` in blocks of 256, with a 6-bit scale for each
        /// 32 codes.
        IQ4_XS = 23,
        /// 4.25 bits a weight: 32 E2M1 floats share a power of two.
        MXFP4 = 39,
        /// 4.5 bits a weight: blocks of 64 E2M1 floats, with an E4M3 scale for each 16.
        NVFP4 = 40,
    }
    codebook {
        /// 1.5625 bits a weight, from a codebook. It can be read but not encoded.
        IQ1_S = 19,
        /// 1.75 bits a weight, from a codebook. It can be read but not encoded.
        IQ1_M = 29,
        /// 2.0625 bits a weight, from a codebook. It can be read but not encoded.
        IQ2_XXS = 16,
        /// 2.3125 bits a weight, from a codebook. It can be read but not encoded.
        IQ2_XS = 17,
        /// 2.5625 bits a weight, from a codebook. It can be read but not encoded.
        IQ2_S = 22,
        /// 3.0625 bits a weight, from a codebook. It can be read but not encoded.
        IQ3_XXS = 18,
        /// 3.4375 bits a weight, from a codebook. It can be read but not encoded.
        IQ3_S = 21,
        /// 1.6875 bits a weight, ternary. It can be read but not encoded.
        TQ1_0 = 34,
        /// 2.0625 bits a weight, ternary. It can be read but not encoded.
        TQ2_0 = 35,
        /// 1.125 bits a weight: 128 signs share a scale. It can be read but not encoded.
        Q1_0 = 41,
        /// 2.25 bits a weight: 64 codes from -1 to 2 share a scale. It can be read but not encoded.
        Q2_0 = 42,
        /// 8-bit floats up to 448, with no scale. It can be read but not encoded.
        F8_E4M3 = 43,
    }
    codebook_outside_gguf {
        /// 8-bit floats up to 57,344. It can be read but not encoded.
        F8_E5M2,
        /// As `F8_E4M3` with half the range, and no negative zero. It can be read but not encoded.
        F8_E4M3FNUZ,
        /// As `F8_E5M2` with no infinity and no negative zero. It can be read but not encoded.
        F8_E5M2FNUZ,
        /// Powers of two. It can be read but not encoded.
        F8_E8M0,
    }
    plain {
        /// Unquantized single precision.
        F32 = 0,
        /// Unquantized half precision.
        F16 = 1,
        /// Unquantized bfloat16.
        BF16 = 30,
    }
}

impl From<QuantScheme> for Format {
    fn from(scheme: QuantScheme) -> Self {
        Self::Scheme(scheme)
    }
}

impl From<Absmax> for Format {
    fn from(format: Absmax) -> Self {
        Self::Absmax(format)
    }
}

impl Format {
    /// [`Absmax::NF4`].
    pub const NF4: Self = Self::Absmax(Absmax::NF4);
    /// [`Absmax::FP4`].
    pub const FP4: Self = Self::Absmax(Absmax::FP4);
    /// [`Absmax::FP8`].
    pub const FP8: Self = Self::Absmax(Absmax::FP8);

    /// Whether its inputs are scaled and rotated.
    #[doc(hidden)]
    pub fn is_rotated(self) -> bool {
        matches!(self.family(), Family::Rotated(_))
    }
}

impl From<Grouped> for Format {
    fn from(format: Grouped) -> Self {
        Self::Grouped(format)
    }
}
