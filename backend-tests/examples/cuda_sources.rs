//! Writes every GPU kernel as CUDA C++ into the given folder.

use burn_quant::Format;

/// Between them, every kind of code and scale.
const OTHERS: [&str; 8] = [
    "Q8S",
    "Q4F:block=32:scale=bf16",
    "E4M3:block=32:scale=ue8m0",
    "E5M2:block=32:scale=f16",
    "E2M1:block=16:scale=ue4m3:global=f32",
    "INT4:zero:ordered",
    "INT3:scale=bf16:bias",
    "FP8:group=row:scale=f32",
];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let folder =
        std::path::PathBuf::from(std::env::args().nth(1).ok_or("usage: cuda_sources FOLDER")?);
    let others = OTHERS.iter().map(|name| name.parse()).collect::<Result<Vec<Format>, _>>()?;
    for format in Format::GGUF.iter().chain(&others) {
        for (kernel, source) in burn_quant::testing::cuda_sources(*format) {
            let name = format!("{format}-{kernel}.cu").replace([':', '='], "_");
            std::fs::write(folder.join(name), source)?;
        }
    }
    Ok(())
}
