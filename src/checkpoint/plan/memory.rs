//! The memory that this process can still take.

use std::fs;
use std::path::Path;

use sysinfo::{MemoryRefreshKind, RefreshKind, System};

/// `None` where the system does not say.
pub fn host_available() -> Option<u64> {
    let system = System::new_with_specifics(
        RefreshKind::nothing().with_memory(MemoryRefreshKind::everything()),
    );
    let available = Some(system.available_memory()).filter(|&bytes| bytes > 0)?;
    let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    Some(available.min(room_in(&groups, Path::new("/sys/fs/cgroup")).unwrap_or(u64::MAX)))
}

/// The least room in the process's control groups and in all above them. sysinfo 0.38 only knows the top one.
pub fn room_in(groups: &str, root: &Path) -> Option<u64> {
    let room = |line: &str| {
        let (controllers, group) = line.split_once(':')?.1.split_once(":/")?;
        // Page cache counts as used but gives way, so only resident memory is taken off.
        let (root, limit, resident) = match controllers {
            "" => (root.to_owned(), "memory.max", "anon "),
            _ if controllers.split(',').any(|name| name == "memory") => {
                (root.join(controllers), "memory.limit_in_bytes", "total_rss ")
            }
            _ => return None,
        };
        let room = |group: &Path| {
            let read = |name| fs::read_to_string(root.join(group).join(name)).ok();
            let (limit, figures) = (read(limit)?, read("memory.stat").unwrap_or_default());
            let used = figures.lines().find_map(|line| line.strip_prefix(resident)?.parse().ok());
            Some(limit.trim().parse::<u64>().ok()?.saturating_sub(used.unwrap_or(0)))
        };
        Path::new(group).ancestors().filter_map(room).min()
    };
    groups.lines().filter_map(room).min()
}
