//! The one list of formats.

use super::scheme::QuantScheme;

/// Declares a family's enum, and a macro that names the codec type of one of its members.
macro_rules! family {
    ($d:tt $family:ident, $with_codec:ident: $($name:ident)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[allow(non_camel_case_types)]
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
        pub(crate) use $with_codec;
    };
}

macro_rules! formats {
    (
        tiled { $($(#[$tiled_doc:meta])* $tiled:ident,)* }
        plain { $($(#[$plain_doc:meta])* $plain:ident,)* }
    ) => {
        /// How the values of a tensor are stored.
        ///
        /// The named formats and their bytes are those of GGUF, and their blocks run along a
        /// tensor's last axis. An axis that the block does not divide ends in a short block.
        ///
        /// ```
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
            $($(#[$tiled_doc])* $tiled,)*
            $($(#[$plain_doc])* $plain,)*
            /// One of Burn's own schemes, whose blocks may run along any axes.
            ///
            /// As text it is the value type and any of `:block=2x16`, `:scale=f16`, `:global=f32`
            /// and `:store=native`, `:store=u32@AXIS` or `:store=packed@AXIS`.
            Scheme(QuantScheme),
        }

        impl Format {
            /// Every format that has a name of its own.
            pub const NAMED: &[Format] = &[$(Self::$tiled,)* $(Self::$plain,)*];

            pub(crate) fn family(self) -> Family {
                match self {
                    $(Self::$tiled => Family::Tiled(TiledFormat::$tiled),)*
                    $(Self::$plain => Family::Plain(PlainFormat::$plain),)*
                    Self::Scheme(scheme) => Family::Scheme(scheme),
                }
            }
        }

        family!($ TiledFormat, with_tiled_codec: $($tiled)*);
        family!($ PlainFormat, with_plain_codec: $($plain)*);
    };
}

formats! {
    tiled {
        /// 4.5 bits a weight: 32 evenly spaced 4-bit codes share a scale.
        Q4_0,
        /// 8.5 bits a weight: 32 evenly spaced 8-bit codes share a scale.
        Q8_0,
        /// 4.5 bits a weight: blocks of 256 with a 6-bit scale and minimum for each 32 codes.
        Q4_K,
        /// 6.5625 bits a weight: blocks of 256 with an 8-bit scale for each 16 codes.
        Q6_K,
        /// 4.5 bits a weight: 32 codes into a table that is denser near zero share a scale.
        IQ4_NL,
        /// 4.25 bits a weight: the table of `IQ4_NL` in blocks of 256, with a 6-bit scale for each
        /// 32 codes.
        IQ4_XS,
    }
    plain {
        /// Unquantized single precision.
        F32,
        /// Unquantized half precision.
        F16,
        /// Unquantized bfloat16.
        BF16,
    }
}

/// Formats that share a memory layout and kernels.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Family {
    Tiled(TiledFormat),
    Plain(PlainFormat),
    Scheme(QuantScheme),
}

impl From<QuantScheme> for Format {
    fn from(scheme: QuantScheme) -> Self {
        Self::Scheme(scheme)
    }
}
