//! bitsandbytes' int8. It finds its outliers at run time, so a file has nothing for them.

use super::parts::{FLOATS, Parts};
use super::settings::Settings;
use super::{Kind, Outcome, Refusal, damaged, uniform};
use crate::checkpoint::file::assembly::{Assembly, Floats, Integers, Offsets, Packing};

pub const KIND: Kind = Kind {
    methods: &["bitsandbytes"],
    marks: &[(".weight", ".weight", Some("I8")), (".SCB", ".weight", None)],
    prepare: |settings| uniform(settings, &["load_in_4bit", "load_in_8bit"]),
    read,
};

fn read(settings: &Settings, parts: &mut Parts<'_>) -> Outcome<Assembly> {
    if settings.optional("load_in_8bit")? == Some(false) {
        return Err(damaged("it is int8, and the config's load_in_8bit is false".to_owned()));
    }
    let codes = parts.take("", &["I8"])?;
    let shape = codes.matrix()?.to_vec();
    let peaks = Floats::by_row(parts.take(".SCB", FLOATS)?, &shape, None)?;
    if parts.has("_format") {
        let format = parts.take("_format", &["U8"])?.shaped(&[])?.bytes(parts.checkpoint)?[0];
        if format != 0 {
            return Err(Refusal::Unread(format!("the weight_format {format}")));
        }
    }
    let (codes, scales) =
        (Integers(codes, Packing::SignedRows), Floats { divisor: 127.0, ..peaks });
    Assembly::integers(shape, (8, None), codes, scales, Offsets::None)
}
