//! The kernels as CUDA C++, made without a device so that any machine can compile them.

use std::sync::Arc;

use cubecl::ir::{FloatKind, HardwareProperties, MemoryDeviceProperties};
use cubecl::prelude::*;
use cubecl_core::Compiler;
use cubecl_cpp::shared::{CompilationOptions, CppCompiler};
use cubecl_cpp::target::Cuda;

use super::decode::{Wanted, copy_word::CopyWord, decode_kernel::DecodeKernel};
use super::encode::scales::{
    Rule, largest_scale::LargestScale, summarize::Summarize, write_scales::WriteScales,
};
use super::encode::write_codes::WriteCodes;
use super::family::view_of;
use super::launch::cube_dim;
use super::matmul::any_layout::{
    MatrixCompilationArg, Quads, few_rows::FewRows, many_rows::ManyRows,
};
use super::matmul::band::{BandOptions, ExtentCompilationArg};
use super::matmul::panels::decode_tiles::DecodeTiles;
use super::matmul::rounding::round_steps::RoundSteps;
use super::matmul::stream::stream_tiles::StreamTiles;
use super::matmul::tallest_band;
use super::transfer::{
    Course, CourseCompilationArg, ScaleWordsCompilationArg, copy_codes::CopyCodes,
    copy_scales::CopyScales,
};
use super::view::{Decoder, RegionsCompilationArg, Strides, StridesCompilationArg};
use crate::Format;
use crate::format::Layout;

const BUFFER: BufferCompilationArg = BufferCompilationArg { inplace: None };
const AXIS: StridesCompilationArg =
    StridesCompilationArg { len: (), major_stride: (), block: (), minor_stride: () };
const REGIONS: RegionsCompilationArg = RegionsCompilationArg {
    headers_at: (),
    scales_at: (),
    zeros_at: (),
    tables_at: (),
    global_at: (),
    cols: (),
    steps: (),
    row_blocks: (),
    block: (),
    blocks: (),
    first_major: (),
    first_minor: (),
};
const COURSE: CourseCompilationArg = CourseCompilationArg {
    extent: (),
    start: (),
    len: (),
    first: (),
    forward: (),
    backward: (),
    listed: (),
    source_len: (),
    block: (),
    stride: (),
};
const SCALE_WORDS: ScaleWordsCompilationArg = ScaleWordsCompilationArg {
    source: (),
    source_global: (),
    out: (),
    out_global: (),
    first: (),
    end: (),
};
const MATRIX: MatrixCompilationArg =
    MatrixCompilationArg { regions: REGIONS, outputs: AXIS, inputs: AXIS };
const EXTENT: ExtentCompilationArg = ExtentCompilationArg { rows: (), outputs: (), pitch: () };

/// What cards from sm_80 on have in common.
fn properties() -> DeviceProperties {
    let hardware = HardwareProperties {
        load_width: 128,
        vector_register_count: None,
        plane_size_min: 32,
        plane_size_max: 32,
        max_bindings: 1024,
        max_shared_memory_size: 48 << 10,
        max_cube_count: (i32::MAX as u32, 65_535, 65_535),
        max_units_per_cube: 1024,
        max_cube_dim: (1024, 1024, 64),
        num_streaming_multiprocessors: None,
        num_cpu_cores: None,
        last_level_cache_size: None,
        num_tensor_cores: None,
        min_tensor_cores_dim: None,
        max_vector_size: VectorSize::MAX,
        cube_mma_reserved_shared_memory: 0,
    };
    let (memory, timing) =
        (MemoryDeviceProperties::new(1 << 32, 512), burn_std::profile::TimingMethod::Device);
    let mut properties =
        DeviceProperties::new(Default::default(), memory, hardware, timing, Default::default());
    cubecl_cpp::register_supported_types(&mut properties);
    properties
}

/// The name and source of each kernel that a matrix in `format` can launch, at its largest band.
pub fn cuda_sources(format: Format) -> Vec<(String, String)> {
    let decoder =
        view_of(&Layout::new(format, &[32, 32]).expect("the format takes a matrix")).decoder;
    let (properties, mut options, mut sources) =
        (Arc::new(properties()), CompilationOptions::default(), Vec::new());
    options.supports_features.dp4a = true;
    macro_rules! add {
        ($name:expr, $kernel:ty, $($argument:expr),*) => {{
            // As each is launched.
            let mode = match $name.starts_with("stream") {
                true => ExecutionMode::Unchecked,
                false => ExecutionMode::Checked,
            };
            let settings = KernelSettings::new(*cube_dim(), mode, AddressType::U32);
            let kernel =
                <$kernel>::new(settings, properties.clone(), Default::default(), $($argument),*);
            let source = CppCompiler::<Cuda>::default().compile(kernel.define(), &options);
            sources.push(($name.to_string(), source.expect("the kernel is valid").to_string()));
        }};
    }
    let axes = || SequenceCompilationArg::<Strides> { values: [AXIS, AXIS].into_iter().collect() };
    let [f32, f16, bf16] = [FloatKind::F32, FloatKind::F16, FloatKind::BF16].map(ElemType::Float);
    let band = |int8| BandOptions {
        rows: tallest_band(decoder, false, int8),
        int8,
        planes: true,
        sliced: false,
    };
    let any_band = BandOptions { rows: tallest_band(decoder, true, false), ..band(false) };

    let rows = Wanted { decoder, indexed: true, scales: false };
    add!("decode", DecodeKernel, BUFFER, BUFFER, BUFFER, REGIONS, axes(), (), rows, bf16);
    add!("many_rows", ManyRows, BUFFER, BUFFER, BUFFER, MATRIX, EXTENT, decoder, f16);
    add!(
        "few_rows",
        FewRows,
        BUFFER,
        BUFFER,
        BUFFER,
        MATRIX,
        EXTENT,
        decoder,
        Quads::None,
        any_band,
        f32
    );
    match decoder {
        Decoder::Plain(_) | Decoder::Codebook(_) | Decoder::Absmax(_) | Decoder::Grouped(_) => {}
        Decoder::Block(spec) => {
            add!("decode_tiles", DecodeTiles, BUFFER, BUFFER, BUFFER, REGIONS, (), spec, f16);
            add!("round_steps", RoundSteps, BUFFER, BUFFER, (), f16);
            add!(
                "stream_exact",
                StreamTiles,
                BUFFER,
                BUFFER,
                BUFFER,
                BUFFER,
                REGIONS,
                EXTENT,
                spec,
                band(false),
                f32
            );
            add!(
                "stream_int8",
                StreamTiles,
                BUFFER,
                BUFFER,
                BUFFER,
                BUFFER,
                REGIONS,
                EXTENT,
                spec,
                band(true),
                f16
            );
        }
        Decoder::Scheme(spec) => {
            for quads in [Quads::Outputs, Quads::Inputs] {
                add!(
                    format!("few_rows_{quads:?}"),
                    FewRows,
                    BUFFER,
                    BUFFER,
                    BUFFER,
                    MATRIX,
                    EXTENT,
                    decoder,
                    quads,
                    any_band,
                    bf16
                );
            }
            for rule in [Rule::Dynamic, Rule::Given, Rule::Kept] {
                add!(
                    format!("write_scales_{rule:?}"),
                    WriteScales,
                    BUFFER,
                    BUFFER,
                    BUFFER,
                    BUFFER,
                    BUFFER,
                    (),
                    (),
                    (),
                    spec,
                    rule
                );
            }
            add!("summarize", Summarize, BUFFER, BUFFER, BUFFER, axes(), (), spec, Rule::Kept);
            add!("largest_scale", LargestScale, BUFFER, BUFFER, (), spec, Rule::Tight);
            add!("write_codes", WriteCodes, BUFFER, BUFFER, REGIONS, axes(), (), (), (), spec);
            let courses = || SequenceCompilationArg::<Course> {
                values: [COURSE, COURSE].into_iter().collect(),
            };
            add!(
                "copy_codes",
                CopyCodes,
                BUFFER,
                BUFFER,
                BUFFER,
                (),
                courses(),
                (),
                (),
                spec.bits(),
                4
            );
            let size = spec.scale_bytes();
            add!(
                "copy_scales",
                CopyScales,
                BUFFER,
                BUFFER,
                BUFFER,
                (),
                courses(),
                SCALE_WORDS,
                size
            );
            add!("copy_word", CopyWord, BUFFER, BUFFER, ());
        }
    }
    sources
}
