//! Shares out a product's output among cubes.

use cubecl::prelude::*;

/// The cubes of one launch. Those that read the same part of the weight run one after another.
///
/// In a flat grid a cube would divide to find its place, and hold the result in registers through its loop.
#[derive(CubeType, CubeLaunch)]
pub struct Grid {
    pub first_down: usize,
    pub first_across: usize,
}

#[cube]
impl Grid {
    /// The cube's place along the rows.
    pub fn down(&self) -> usize {
        self.first_down + usize::cast_from(CUBE_POS_X)
    }

    /// Its place along the outputs.
    pub fn across(&self) -> usize {
        self.first_across + usize::cast_from(CUBE_POS_Y)
    }
}

/// The launches for exactly `down` by `across` cubes. There is one, unless a side is too long for the device.
pub fn launches(
    client: &Client,
    down: usize,
    across: usize,
) -> impl Iterator<Item = (CubeCount, GridLaunch)> {
    let (most_down, most_across, _) = client.properties().hardware.max_cube_count;
    let parts = |len: usize, most: u32| {
        let most = most as usize;
        (0..len).step_by(most).map(move |first| (first, most.min(len - first) as u32))
    };
    parts(down, most_down).flat_map(move |(first_down, x)| {
        parts(across, most_across).map(move |(first_across, y)| {
            (CubeCount::new_2d(x, y), GridLaunch::new(first_down, first_across))
        })
    })
}
