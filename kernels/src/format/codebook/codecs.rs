//! Where the fields of each format lie.

use super::float8;
use super::spec::{Codebook, CodebookCodec, CodebookSpec, Codes, Field};

macro_rules! codecs {
    ($($name:ident = $spec:expr;)*) => {$(
        #[allow(non_camel_case_types)]
        pub struct $name;

        impl CodebookCodec for $name {
    const SPEC: CodebookSpec = $spec;
        }
    )*};
}

const fn with_scale(bytes: usize, scale_at: usize, codes: Codes) -> CodebookSpec {
    CodebookSpec { block: 256, bytes, scale: Field::every(1, 8 * scale_at, 4, 4), codes }
}

const fn even(block: usize, bits: usize, step: u8) -> CodebookSpec {
    let codes = Codes::Even { code: Field::every(1, 16, bits, bits), step };
    CodebookSpec { block, ..with_scale(2 + block * bits / 8, 0, codes) }
}

const fn floats(table: &'static [u8]) -> CodebookSpec {
    CodebookSpec { block: 1, ..with_scale(1, 0, Codes::Float(table)) }
}

const fn book(bytes: usize, book: Codebook) -> CodebookSpec {
    with_scale(bytes, 0, Codes::Codebook(book))
}

/// Its levels are eight times ggml's, which makes their shift a whole number.
const IQ1_S_BOOK: Codebook = Codebook {
    entries: include_bytes!("tables/iq1_s.bin"),
    levels: [-8, 0, 8, 0, 0, 0, 0, 0],
    index: (Field::every(8, 16, 8, 8), Some(Field::fours(8, 272, 3, 16))),
    signs: None,
    lowered: Some(Field::every(32, 287, 1, 16)),
    sub_scale: Field::every(32, 284, 3, 16),
    divisor: 8,
};

const IQ1_M_BOOK: Codebook = Codebook {
    index: (Field::every(8, 0, 8, 8), Some(Field::every(8, 256, 3, 4))),
    lowered: Some(Field::every(8, 259, 1, 4)),
    sub_scale: Field::fours(16, 384, 3, 16),
    ..IQ1_S_BOOK
};

const IQ2_XXS_BOOK: Codebook = Codebook {
    entries: include_bytes!("tables/iq2_xxs.bin"),
    levels: [8, 25, 43, 0, 0, 0, 0, 0],
    index: (Field::fours(8, 16, 8, 64), None),
    signs: Some(Field::fours(8, 48, 7, 64)),
    lowered: None,
    sub_scale: Field::every(32, 76, 4, 64),
    divisor: 8,
};

const IQ2_XS_BOOK: Codebook = Codebook {
    entries: include_bytes!("tables/iq2_xs.bin"),
    index: (Field::every(8, 16, 9, 16), None),
    signs: Some(Field::every(8, 25, 7, 16)),
    sub_scale: Field::every(16, 528, 4, 4),
    ..IQ2_XXS_BOOK
};

const IQ2_S_BOOK: Codebook = Codebook {
    entries: include_bytes!("tables/iq2_s.bin"),
    index: (Field::every(8, 16, 8, 8), Some(Field::every(8, 528, 2, 2))),
    signs: Some(Field::every(8, 272, 8, 8)),
    sub_scale: Field::every(16, 592, 4, 4),
    ..IQ2_XXS_BOOK
};

const IQ3_XXS_BOOK: Codebook = Codebook {
    entries: include_bytes!("tables/iq3_xxs.bin"),
    levels: [4, 12, 20, 28, 36, 44, 52, 62],
    index: (Field::every(4, 16, 8, 8), None),
    signs: Some(Field::fours(8, 528, 7, 32)),
    lowered: None,
    sub_scale: Field::every(32, 556, 4, 32),
    divisor: 4,
};

const IQ3_S_BOOK: Codebook = Codebook {
    entries: include_bytes!("tables/iq3_s.bin"),
    levels: [1, 3, 5, 7, 9, 11, 13, 15],
    index: (Field::every(4, 16, 8, 8), Some(Field::every(4, 528, 1, 1))),
    signs: Some(Field::every(8, 592, 8, 8)),
    lowered: None,
    sub_scale: Field::every(32, 848, 4, 4),
    divisor: 1,
};

codecs! {
    IQ1_S = book(50, IQ1_S_BOOK);
    IQ1_M = CodebookSpec { scale: Field::every(1, 396, 4, 16), ..book(56, IQ1_M_BOOK) };
    IQ2_XXS = book(66, IQ2_XXS_BOOK);
    IQ2_XS = book(74, IQ2_XS_BOOK);
    IQ2_S = book(82, IQ2_S_BOOK);
    IQ3_XXS = book(98, IQ3_XXS_BOOK);
    IQ3_S = book(110, IQ3_S_BOOK);
    TQ1_0 = with_scale(54, 52, Codes::Trits);
    TQ2_0 = with_scale(66, 64, Codes::TwoBits);
    Q1_0 = even(128, 1, 2);
    Q2_0 = even(64, 2, 1);
    F8_E4M3 = floats(&float8::E4M3);
    F8_E5M2 = floats(&float8::E5M2);
    F8_E4M3FNUZ = floats(&float8::E4M3FNUZ);
    F8_E5M2FNUZ = floats(&float8::E5M2FNUZ);
    F8_E8M0 = floats(&float8::E8M0);
}
