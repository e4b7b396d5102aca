//! The kernels as CUDA C++ or PTX, made without a device so that any machine can compile them.

use std::sync::Arc;

use burn::backend::cubecl::dtype_to_storage_type;
use burn_quant_kernels::format::{Layout, Product};
use burn_std::DType;
use cubecl::features::{MmaConfig, WgmmaConfig, WgmmaElems};
use cubecl::ir::{
    ContiguousElements, FloatKind, HardwareProperties, MemoryDeviceProperties, MmaProperties,
    TargetProperties,
};
use cubecl::prelude::*;
use cubecl_core::Compiler;
use cubecl_cpp::cuda::mma::manual::contiguous_elements_cuda;
use cubecl_cpp::shared::{CompilationOptions, CppCompiler};
use cubecl_cpp::target::Cuda;

use super::attention::append::{append::Append, flag_overflow::FlagOverflow};
use super::attention::portable::{attend_parts::AttendParts, merge_parts::MergeParts};
use super::decode::{Wanted, copy_word::CopyWord, decode_kernel::DecodeKernel};
use super::encode::scales::{
    Rule, largest_scale::LargestScale, summarize::Summarize, write_scales::WriteScales,
};
use super::encode::write_codes::WriteCodes;
use super::family::rotated::rotate_rows::RotateRows;
use super::launch::{UNITS, cube_dim};
use super::matmul::any_layout::{
    MatrixCompilationArg, Quads, few_rows::FewRows, many_rows::ManyRows,
};
use super::matmul::band::{BandOptions, ExtentCompilationArg, FLOAT_BAND};
use super::matmul::float16::choice::{Reading, WARPGROUPS};
use super::matmul::float16::cooperative::{Cooperative, by_cooperation::ByCooperation};
use super::matmul::float16::streaming::{Streaming, by_streaming::ByStreaming};
use super::matmul::float16::twins::{Float16, Twins};
use super::matmul::float16::warpgroups::{Warpgroups, by_warpgroups::ByWarpgroups};
use super::matmul::float16::{self, Float16Kernel};
use super::matmul::fp8::round_rows::RoundRows;
use super::matmul::grid::GridCompilationArg;
use super::matmul::oriented;
use super::matmul::panels::decode_tiles::DecodeTiles;
use super::matmul::stream::stream_tiles::StreamTiles;
use super::matmul::tiled::abilities::{Abilities, Support};
use super::matmul::tiled::activations::{
    ROUND, SlotOptions, arrange::Arrange, round_slots::RoundSlots,
};
use super::matmul::tiled::dots::by_dots::ByDots;
use super::matmul::tiled::matrix::on_matrix_units::OnMatrixUnits;
use super::matmul::tiled::mma::PLANE;
use super::matmul::tiled::outliers::measure_columns::MeasureColumns;
use super::matmul::tiled::patch::Patch;
use super::matmul::tiled::tiling::Tiling;
use super::matmul::tiled::weight::WeightCompilationArg;
use super::matmul::tiled::{Method, Tiled};
use super::steps::{
    copy_corner::CopyCorner, gate_values::GateValues, norm_rows::NormRows,
    rotate_heads::RotateHeads,
};
use super::transfer::{
    Course, CourseCompilationArg, ScaleWordsCompilationArg, copy_codes::CopyCodes,
    copy_scales::CopyScales,
};
use super::view::{Decoder, RegionsCompilationArg, Strides, StridesCompilationArg};
use crate::{Compute, Format};

const BUFFER: BufferCompilationArg = BufferCompilationArg { inplace: None };
const TENSOR: TensorCompilationArg =
    TensorCompilationArg { buffer: BUFFER, meta: TensorMetaCompilationArg { len: (), rank: () } };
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
const GRID: GridCompilationArg = GridCompilationArg { first_down: (), first_across: () };

/// What cards from sm_80 on have in common, and Hopper's warpgroups.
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
    for float in [FloatKind::F16, FloatKind::BF16].map(ElemType::Float) {
        let elems = WgmmaElems { a: float, b: float, cd: ElemType::Float(FloatKind::F32) };
        let config = WgmmaConfig { elems, m: 64, n_granularity: 8, n_max: 256, k: 16 };
        properties.features.matmul.wgmma.insert(config);
        let config =
            MmaConfig { a_type: float, b_type: float, cd_type: elems.cd, m: 16, n: 16, k: 16 };
        properties.features.matmul.cmma.insert(config);
    }
    properties
}

/// A kernel as a compiler gives it.
pub struct CudaSource {
    /// The kernel's, with what it is compiled for.
    pub name: String,
    /// CUDA C++, or from LLVM PTX.
    pub text: String,
    /// For a fast product: the instruction that it is built on, and a lane's weights for each of those.
    pub product: Option<(&'static str, f32)>,
}

fn target() -> TargetProperties {
    let mma = MmaProperties {
        contiguous_elements: ContiguousElements::new(contiguous_elements_cuda),
        ..Default::default()
    };
    TargetProperties { mma }
}

/// `llvm` is an architecture to compile for, such as 90.
fn compile(kernel: KernelDefinition, llvm: Option<u32>) -> String {
    let mut options = CompilationOptions::default();
    (options.supports_features.dp4a, options.supports_features.grid_constants) = (true, true);
    match llvm {
        None => {
            let source = CppCompiler::<Cuda>::default().compile(kernel, &options);
            source.expect("the kernel is valid").to_string()
        }
        #[cfg(feature = "cuda")]
        Some(arch) => {
            use cubecl::cuda::compiler::CudaBackend;
            use cubecl::cuda::{CudaCompilationOptions, CudaCompiler, CudaRepresentation};
            let arch = Some(cubecl::ir::nvidia::SmArch::new(arch, true));
            let options = CudaCompilationOptions { cpp: options, arch, ptx_version: None };
            match CudaCompiler::new(CudaBackend::Llvm).compile(kernel, &options) {
                Ok(CudaRepresentation::Llvm(module)) => module
                    .ptx
                    .iter()
                    .take_while(|&&byte| byte != 0)
                    .map(|&byte| byte as u8 as char)
                    .collect(),
                other => panic!("LLVM gave {other:?}"),
            }
        }
        #[cfg(not(feature = "cuda"))]
        Some(_) => panic!("LLVM needs the feature `cuda`"),
    }
}

fn weight<S: Float>(tiling: Tiling, abilities: Abilities) -> WeightCompilationArg<S> {
    let (lines, words, halves, matrix) = (BUFFER, BUFFER, BUFFER, MATRIX);
    WeightCompilationArg { lines, words, halves, matrix, tiling, abilities }
}

fn abilities(llvm: bool) -> Abilities {
    let permute = if llvm { Support::Absent } else { Support::Native };
    Abilities { mma: true, permute, dp4a: !llvm, halves: true, planes: true }
}

/// The 16-bit kernels for inputs in `dtype`. Every patch is taken forward in f16, and otherwise some stand for the rest.
fn float16_kernels(layout: &Layout, dtype: DType, llvm: Option<u32>) -> Vec<Float16Kernel> {
    let mut kernels = Vec::new();
    for sums_rows in [false, true] {
        let product = Product { sums_rows, compute: Compute::Float16 };
        let Some(Reading { tiling, transposed, float }) =
            Reading::of(&oriented(layout, product), product, 1, dtype)
        else {
            continue;
        };
        let takes_all = dtype == DType::F16 && !sums_rows;
        let streaming =
            [1, 16, 32].into_iter().filter(|&rows| !transposed && (takes_all || rows == 1));
        let streaming =
            streaming.map(|rows| float16::Method::Streaming(Streaming::choose(rows, 8192, 132)));
        let warpgroups = WARPGROUPS.into_iter().filter(|&(squares, ..)| {
            llvm.is_none_or(|arch| arch == 90) && (takes_all || squares == 2)
        });
        let warpgroups = warpgroups.map(|(squares, rows, _)| {
            float16::Method::Warpgroups(Warpgroups { squares, rows, inline: llvm.is_none() })
        });
        let cooperative = Cooperative::fitting((16, 16, 16), PLANE, 48 << 10)
            .filter(|_| takes_all || dtype == DType::F32 && sums_rows)
            .map(float16::Method::Cooperative);
        let (abilities, twins) = (abilities(llvm.is_some()), Twins { float, native: true });
        let kernel = |method| Float16Kernel { tiling, transposed, abilities, twins, method };
        kernels.extend(streaming.chain(warpgroups).chain(cooperative).map(kernel));
    }
    kernels
}

/// The kernels that an H100 multiplies an 8192 x 8192 weight by, for some numbers of rows.
fn tiled_kernels(layout: &Layout, llvm: bool) -> Vec<Tiled> {
    let tiling = |(compute, sums_rows)| {
        let product = Product { sums_rows, compute };
        Tiling::for_bytes(&oriented(layout, product), product)
    };
    let products = [(Compute::Int8, false), (Compute::Int8, true), (Compute::Fp8, false)];
    let mut kernels = Vec::new();
    for tiling in products.into_iter().filter_map(tiling).filter(|tiling| !(llvm && tiling.fp8)) {
        let abilities = abilities(llvm);
        let dots = (!llvm && !tiling.fp8).then(|| Method::dots(tiling, 1));
        let patches = [8, 16, 32, 512].map(|rows| Patch::choose(tiling, rows, [8192; 2], 132));
        let methods = dots.into_iter().chain(patches.map(Method::Matrix));
        kernels.extend(methods.map(|method| Tiled { tiling, abilities, method }));
    }
    kernels
}

/// Each kernel that a matrix in `format` can launch. F32 also has those that take no format.
pub fn cuda_sources(format: Format, llvm: Option<u32>) -> Vec<CudaSource> {
    let layout = Layout::new(format, &[256, 256]).expect("the format takes a matrix");
    let decoder = oriented(&layout, Product::forward(Compute::Exact)).decoder;
    let (properties, target, mut sources) =
        (Arc::new(properties()), Arc::new(target()), Vec::new());
    macro_rules! add {
        ($name:expr, $units:expr, $product:expr => $kernel:ty, $($argument:expr),*) => {{
            // As each is launched.
            let mode = match $name.starts_with("stream") || $product.is_some() {
                true => ExecutionMode::Unchecked,
                false => ExecutionMode::Checked,
            };
            let settings = KernelSettings::new(*$units, mode, AddressType::U32);
            let kernel = <$kernel>::new(settings, properties.clone(), target.clone(), $($argument),*);
            let text = compile(kernel.define(), llvm);
            sources.push(CudaSource { name: $name.to_string(), text, product: $product });
        }};
        ($name:expr, $kernel:ty, $($argument:expr),*) => {
            add!($name, cube_dim(), None::<(&str, f32)> => $kernel, $($argument),*)
        };
    }
    let axes = || SequenceCompilationArg::<Strides> { values: [AXIS, AXIS].into_iter().collect() };
    let [f32, f16, bf16] = [FloatKind::F32, FloatKind::F16, FloatKind::BF16].map(ElemType::Float);
    let turned = |tiling: Tiling| if tiling.turned { "_turned" } else { "" };
    let band = |rows| BandOptions { rows, planes: true, sliced: false };

    for dtype in [DType::F16, DType::F32] {
        for kernel in float16_kernels(&layout, dtype, llvm) {
            let Float16Kernel { tiling, transposed, abilities, twins, method } = kernel;
            let name = format!(
                "{method}_{}{}{}",
                dtype.name(),
                turned(tiling),
                if transposed { "_transposed" } else { "" }
            );
            let units = CubeDim::new_1d(method.units() as u32);
            let [given, operand] = [dtype, twins.float.dtype()].map(dtype_to_storage_type);
            match method {
                float16::Method::Streaming(patch) => add!(
                    name, units, Some(("HMMA", 8.0 / patch.bands as f32))
                        => ByStreaming, weight(tiling, abilities), BUFFER, BUFFER, EXTENT, GRID, patch, if patch.takes_any_type() { Float16::of(dtype) } else { Some(twins.float) }, twins, given, f16
                ),
                // Its loop that counts is the one that decodes, and it has one fence.
                float16::Method::Warpgroups(patch) => add!(
                    name, units, Some(("MEMBAR", 128.0))
                        => ByWarpgroups, weight(tiling, abilities), (), BUFFER, EXTENT, GRID, patch, transposed, twins, given, operand, f16
                ),
                float16::Method::Cooperative(patch) => add!(
                    name, units, Some(("HMMA", 0.5))
                        => ByCooperation, weight(tiling, abilities), BUFFER, BUFFER, EXTENT, GRID, patch, transposed, twins, given, operand, f16
                ),
                float16::Method::Emulated(_) => unreachable!("no card runs it"),
            }
        }
    }
    for tiled @ Tiled { tiling, abilities, method } in tiled_kernels(&layout, llvm.is_some()) {
        let name = format!("{method}{}", turned(tiling));
        match method {
            Method::Dots(rows) => add!(
                name, cube_dim(), Some(("IDP", 4.0 / rows as f32))
                    => ByDots, weight(tiling, abilities), BUFFER, BUFFER, BUFFER, BUFFER, EXTENT, GRID, band(rows), f16, f16
            ),
            Method::Matrix(patch) => {
                let units = CubeDim::new_1d(patch.units() as u32);
                let weights = 16.0 / (patch.bands * tiling.groups()) as f32;
                let product = (if tiling.fp8 { "QMMA" } else { "IMMA" }, weights);
                add!(
                    name, units, Some(product)
                        => OnMatrixUnits, weight(tiling, abilities), BUFFER, BUFFER, BUFFER, BUFFER, EXTENT, GRID, patch, tiled.mma(), f16, f16
                );
            }
        }
    }
    if let Some(one) = tiled_kernels(&layout, llvm.is_some()).iter().find(|one| !one.tiling.fp8) {
        add!("measure_columns", MeasureColumns, weight(one.tiling, one.abilities), BUFFER, f16);
    }
    // LLVM takes `exp` from the CUDA toolkit.
    if format == Format::F32 && llvm.is_none() {
        add!("gate_values", GateValues, BUFFER, BUFFER, BUFFER, (), f16);
        add!("attend_parts", AttendParts, TENSOR, TENSOR, TENSOR, BUFFER, BUFFER, (), (), 128, f16);
        add!("merge_parts", MergeParts, BUFFER, TENSOR, (), f32);
    }
    if format == Format::F32 {
        add!("flag_overflow", FlagOverflow, TENSOR, TENSOR, TENSOR, BUFFER, f32);
        let slots = |fp8| SlotOptions { fp8, groups: 1, round: ROUND, units: UNITS };
        add!(
            "round_int8",
            RoundSlots,
            BUFFER,
            BUFFER,
            BUFFER,
            BUFFER,
            BUFFER,
            BUFFER,
            EXTENT,
            slots(false),
            f16
        );
        add!(
            "round_fp8",
            RoundSlots,
            BUFFER,
            BUFFER,
            BUFFER,
            BUFFER,
            BUFFER,
            BUFFER,
            EXTENT,
            slots(true),
            bf16
        );
        add!("round_rows", RoundRows, BUFFER, BUFFER, (), (), false, bf16, bf16);
        add!("rotate_rows", RotateRows, BUFFER, BUFFER, BUFFER, (), (), (), false, bf16, f32);
        add!("arrange", Arrange, BUFFER, BUFFER, BUFFER, (), EXTENT, f16);
        add!("norm_rows", NormRows, BUFFER, BUFFER, BUFFER, (), (), (), bf16, f32);
        add!("rotate_heads", RotateHeads, TENSOR, BUFFER, BUFFER, BUFFER, (), (), false, f16);
        add!("copy_corner", CopyCorner, TENSOR, TENSOR, (), f16);
        add!(
            "append",
            Append,
            TENSOR,
            TENSOR,
            TENSOR,
            BUFFER,
            BUFFER,
            TENSOR,
            TENSOR,
            BUFFER,
            (),
            (),
            f32,
            f16
        );
    }

    let rows = Wanted { decoder, indexed: true, scales: false };
    add!("decode", DecodeKernel, BUFFER, BUFFER, BUFFER, REGIONS, axes(), (), rows, bf16);
    add!("many_rows", ManyRows, BUFFER, BUFFER, BUFFER, MATRIX, EXTENT, GRID, decoder, f16);
    let variants = [
        ("", Quads::None, f32),
        ("_Outputs", Quads::Outputs, bf16),
        ("_Inputs", Quads::Inputs, bf16),
    ];
    let has_quads = matches!(decoder, Decoder::Scheme(_));
    for &(suffix, quads, float) in if has_quads { &variants[..] } else { &variants[..1] } {
        for rows in [1, FLOAT_BAND] {
            let name = format!("few_rows{suffix}_{rows}");
            add!(
                name,
                FewRows,
                BUFFER,
                BUFFER,
                BUFFER,
                MATRIX,
                EXTENT,
                GRID,
                decoder,
                quads,
                band(rows),
                float
            );
        }
    }
    match decoder {
        Decoder::Plain(_)
        | Decoder::Codebook(_)
        | Decoder::Absmax(_)
        | Decoder::Grouped(_)
        | Decoder::Trellis(_) => {}
        Decoder::Block(spec) => {
            add!("decode_tiles", DecodeTiles, BUFFER, BUFFER, BUFFER, REGIONS, (), spec, f16);
            for rows in [1, FLOAT_BAND] {
                add!(
                    format!("stream_{rows}"),
                    StreamTiles,
                    BUFFER,
                    BUFFER,
                    BUFFER,
                    BUFFER,
                    REGIONS,
                    EXTENT,
                    GRID,
                    spec,
                    band(rows),
                    f32
                );
            }
        }
        Decoder::Scheme(spec) => {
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
