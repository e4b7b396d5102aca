//! Prints how stock Flex fares on the shared cases, beside `Packed<Flex>`.

use std::panic::{AssertUnwindSafe, catch_unwind, set_hook};

use backend_tests::{Case, cases};
use burn::backend::Flex;
use burn_quant::Packed;

fn passes(case: Case) -> usize {
    catch_unwind(AssertUnwindSafe(case.run)).is_ok().into()
}

fn main() {
    set_hook(Box::new(|_| {}));
    let mut groups: Vec<(&str, [usize; 3])> = Vec::new();
    for (stock, packed) in
        cases::<Flex>(Default::default()).into_iter().zip(cases::<Packed<Flex>>(Default::default()))
    {
        if groups.last().is_none_or(|(group, _)| *group != stock.group) {
            groups.push((stock.group, [0; 3]));
        }
        let (_, [all, on_stock, on_packed]) = groups.last_mut().expect("there is a group");
        (*all, *on_stock, *on_packed) =
            (*all + 1, *on_stock + passes(stock), *on_packed + passes(packed));
    }
    println!(
        "| group | cases | stock Flex passes | stock Flex fails | `Packed<Flex>` passes |\n|---|--:|--:|--:|--:|"
    );
    for (group, [all, stock, packed]) in groups {
        println!("| {group} | {all} | {stock} | {} | {packed} |", all - stock);
    }
}
