//! The kernels as CUDA C++, made without a device so that any machine can compile them.

use std::sync::Arc;

use cubecl::ir::{FloatKind, HardwareProperties, MemoryDeviceProperties};
use cubecl::prelude::*;
use cubecl_core::Compiler;
use cubecl_cpp::shared::{CompilationOptions, CppCompiler};
use cubecl_cpp::target::Cuda;

use super::any_layout::{MatrixCompilationArg, Quads, few_rows::FewRows, many_rows::ManyRows};
use super::band::{ExtentCompilationArg, Options};
use super::decode::{self, copy_word::CopyWord, decode_kernel::DecodeKernel};
use super::encode::write_codes::WriteCodes;
use super::launch::cube_dim;
use super::matmul::tallest_band;
use super::panels::decode_tiles::DecodeTiles;
use super::read::{Axis, AxisCompilationArg, Kind, RegionsCompilationArg, View};
use super::rounding::round_steps::RoundSteps;
use super::scales::{
    Rule, largest_scale::LargestScale, summarize::Summarize, write_scales::WriteScales,
};
use super::stream::stream_tiles::StreamTiles;
use crate::Format;
use crate::format::Layout;

const BUFFER: BufferCompilationArg = BufferCompilationArg { inplace: None };
const AXIS: AxisCompilationArg =
    AxisCompilationArg { len: (), block: (), code_stride: (), scale_stride: () };
const REGIONS: RegionsCompilationArg = RegionsCompilationArg {
    scales: (),
    global: (),
    steps: (),
    blocks: (),
    cols: (),
    block: (),
    zeros: (),
    code: (),
    scale: (),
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
    let kind = View::of(&Layout::new(format, &[32, 32]).expect("the format takes a matrix")).kind;
    let (properties, mut options, mut sources) =
        (Arc::new(properties()), CompilationOptions::default(), Vec::new());
    options.supports_features.dp4a = true;
    macro_rules! add {
        ($name:expr, $kernel:ty, $($argument:expr),*) => {{
            // As each is launched.
            let mode = if $name.starts_with("stream") { ExecutionMode::Unchecked } else { ExecutionMode::Checked };
            let settings = KernelSettings::new(*cube_dim(), mode, AddressType::U32);
            let kernel = <$kernel>::new(settings, properties.clone(), Default::default(), $($argument),*);
            let source = CppCompiler::<Cuda>::default().compile(kernel.define(), &options);
            sources.push(($name.to_string(), source.expect("the kernel is valid").to_string()));
        }};
    }
    let axes = || SequenceCompilationArg::<Axis> { values: [AXIS, AXIS].into_iter().collect() };
    let [f32, f16, bf16] = [FloatKind::F32, FloatKind::F16, FloatKind::BF16].map(ElemType::Float);
    let band = |int8| Options { rows: tallest_band(kind, false, int8), int8, planes: true };
    let any_band = Options { rows: tallest_band(kind, true, false), ..band(false) };

    let rows = decode::Options { kind, indexed: true, scales: false };
    add!("decode", DecodeKernel, BUFFER, BUFFER, BUFFER, REGIONS, axes(), (), rows, bf16);
    add!("many_rows", ManyRows, BUFFER, BUFFER, BUFFER, MATRIX, EXTENT, kind, f16);
    add!(
        "few_rows",
        FewRows,
        BUFFER,
        BUFFER,
        BUFFER,
        MATRIX,
        EXTENT,
        kind,
        Quads::None,
        any_band,
        f32
    );
    match kind {
        Kind::Plain(_) | Kind::Coded(_) | Kind::Scaled(_) => {}
        Kind::Tiled(spec) => {
            add!("decode_tiles", DecodeTiles, BUFFER, BUFFER, BUFFER, REGIONS, (), (), spec, f16);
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
        Kind::Grid(coding) => {
            for quads in [Quads::Outputs, Quads::Inputs] {
                add!(
                    format!("few_rows_{quads:?}"),
                    FewRows,
                    BUFFER,
                    BUFFER,
                    BUFFER,
                    MATRIX,
                    EXTENT,
                    kind,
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
                    coding,
                    rule
                );
            }
            add!("summarize", Summarize, BUFFER, BUFFER, BUFFER, axes(), (), coding, Rule::Kept);
            add!("largest_scale", LargestScale, BUFFER, BUFFER, (), coding, Rule::Tight);
            add!("write_codes", WriteCodes, BUFFER, BUFFER, REGIONS, axes(), (), (), (), coding);
            add!("copy_word", CopyWord, BUFFER, BUFFER, ());
        }
    }
    sources
}
