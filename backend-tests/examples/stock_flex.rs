//! Prints how stock Flex fares on the shared cases, with every extension tried.

use backend_tests::table;
use burn::backend::Flex;
use burn_quant_suite::{Extension, Suite};

fn main() {
    table::print(Suite::<Flex>::new(Default::default()).with(Extension::ALL).cases());
}
