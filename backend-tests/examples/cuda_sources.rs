//! Writes the GPU kernels into a folder as CUDA C++, or with an architecture such as 90 as LLVM's PTX.
//!
//! usage: cuda_sources FOLDER [--llvm ARCH] [FORMAT...]

use burn_quant::Format;
use burn_quant::testing::{CudaSource, cuda_sources};

/// With GGUF's, every kind of code and scale.
const OTHERS: [&str; 12] = [
    "Q8S",
    "Q4S:block=32x1",
    "Q4F:block=32:scale=bf16",
    "E4M3:block=32:scale=ue8m0",
    "E5M2:block=32:scale=f16",
    "E2M1:block=16:scale=ue4m3:global=f32",
    "NF4:double",
    "FP8",
    "INT4:zero:ordered",
    "INT3:scale=bf16:bias",
    "INT8:group=row:scale=f32",
    "FP8:group=row:scale=f32",
];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let (folder, llvm, names) = match &arguments[..] {
        [folder, flag, arch, names @ ..] if flag == "--llvm" => {
            (folder, Some(arch.parse()?), names)
        }
        [folder, names @ ..] => (folder, None, names),
        [] => return Err("usage: cuda_sources FOLDER [--llvm ARCH] [FORMAT...]".into()),
    };
    let mut formats = names.iter().map(|name| name.parse()).collect::<Result<Vec<Format>, _>>()?;
    if formats.is_empty() {
        formats = OTHERS.iter().map(|name| name.parse()).collect::<Result<_, _>>()?;
        formats.extend(Format::GGUF);
    }
    let extension = llvm.map_or("cu".to_owned(), |arch| format!("sm_{arch}.ptx"));
    for format in formats {
        for CudaSource { name, text, product } in cuda_sources(format, llvm) {
            let file = format!("{format}-{name}.{extension}").replace([':', '='], "_");
            let note = product.map(|(by, weights)| format!("// {weights} weights for each {by}\n"));
            std::fs::write(format!("{folder}/{file}"), note.unwrap_or_default() + &text)?;
        }
    }
    Ok(())
}
