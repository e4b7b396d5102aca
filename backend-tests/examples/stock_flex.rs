//! Prints how stock Flex fares on the shared cases, with every extension tried.

#[path = "common/table.rs"]
mod table;

fn main() {
    table::print(backend_tests::cases::<burn::backend::Flex>(Default::default()));
}
