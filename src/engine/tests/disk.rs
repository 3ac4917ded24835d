//! The disk tier, across restarts and with files that something has happened to.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use tempfile::TempDir;

use super::rig::{Rig, keeping, message, prompt, roomy};
use super::simulation::{arrivals, simulate};
use super::*;
use crate::program::PAGE_SLOTS;

fn settings(dir: &Path) -> DiskSettings {
    DiskSettings {
        dir: dir.into(),
        identity: b"a".into(),
        devices: 1,
        model: "a".into(),
        most_bytes: 1 << 30,
        spare_bytes: 0,
    }
}

fn start(settings: DiskSettings, recurrent: bool) -> Rig {
    Rig::new(roomy(), Policy { keeping: keeping(recurrent), disk: Some(settings), ..Policy::default() })
}

/// Sorted.
fn files(dir: &Path, extension: &str) -> Vec<PathBuf> {
    let paths = fs::read_dir(dir).into_iter().flatten().map(|entry| entry.unwrap().path());
    let mut found: Vec<PathBuf> =
        paths.flat_map(|path| if path.is_dir() { files(&path, extension) } else { vec![path] }).collect();
    found.retain(|path| path.extension().unwrap() == extension);
    found.sort();
    found
}

fn on_both(test: impl Fn(&Path, bool)) {
    [false, true].into_iter().for_each(|recurrent| test(TempDir::new().unwrap().path(), recurrent));
}

fn conversation(seed: u64) -> Vec<u32> {
    prompt(&[&message(seed, 100), &message(2, 900)])
}

#[test]
fn a_turn_writes_its_new_pages_and_one_snapshot_and_resumes_after_a_crash() {
    on_both(|dir, recurrent| {
        let first = conversation(1);
        let (reply, _) = start(settings(dir), recurrent).ask(&first, 30);
        let (pages, tails) = (files(dir, "page"), files(dir, "tail"));
        assert_eq!((pages.len(), tails.len()), (if recurrent { 15 } else { 16 }, 1));
        assert!(pages.iter().chain(&tails).all(|file| file.metadata().unwrap().permissions().mode() & 0o777 == 0o600));
        let inodes = || {
            pages.iter().map(|page| std::os::unix::fs::MetadataExt::ino(&page.metadata().unwrap())).collect::<Vec<_>>()
        };
        let before = inodes();

        let (_, computed) = start(settings(dir), recurrent).ask(&prompt(&[&first, &reply, &message(3, 128)]), 30);
        assert_eq!(computed, 131 + if recurrent { 33 } else { 1 });
        assert_eq!((files(dir, "page").len(), files(dir, "tail").len(), inodes()), (18, 2, before));
    });
}

#[test]
fn stopping_saves_the_system_text_and_unfinished_work_too() {
    on_both(|dir, recurrent| {
        let (mut rig, long) = (start(settings(dir), recurrent), prompt(&[&message(5, 3000)]));
        rig.ask(&prompt(&[&message(1, 600), &message(2, 400)]), 30);
        let _events = rig.submit(&long, 5, |_| ());
        rig.rounds(4);
        rig.scheduler.close(Instant::now() + Duration::from_secs(600)).unwrap();
        drop(rig);

        let mut rig = start(settings(dir), recurrent);
        assert_eq!(rig.ask(&long, 5).1, long.len() - 4 * 128);
        assert!(rig.ask(&prompt(&[&message(1, 600), &message(7, 10)]), 5).1 <= 13 + 600 % PAGE_SLOTS);
    });
}

#[test]
fn what_came_from_disk_stays_in_memory() {
    on_both(|dir, recurrent| {
        let system = message(1, 900);
        start(settings(dir), recurrent).ask(&prompt(&[&system]), 1);
        let mut rig = start(settings(dir), recurrent);
        rig.ask(&prompt(&[&system, &message(2, 10)]), 1);
        fs::remove_dir_all(dir).ok();
        assert!(rig.ask(&prompt(&[&system, &message(3, 10)]), 1).1 <= 13);
    });
}

#[test]
fn several_choices_save_the_snapshot_before_the_reply_s_opening() {
    let (dir, history) = (TempDir::new().unwrap(), message(1, 900));
    let mut rig = start(settings(dir.path()), true);
    let _choices = [0; 3].map(|_| rig.submit(&prompt(&[&history]), 5, |_| ()));
    finish(&mut rig.scheduler);
    drop(rig);
    assert_eq!(start(settings(dir.path()), true).ask(&prompt(&[&history, &[9]]), 1).1, 4);
}

#[test]
fn two_servers_keep_to_one_budget() {
    let (dir, most_bytes) = (TempDir::new().unwrap(), 20_000);
    let rigs = [0; 2].map(|_| start(DiskSettings { most_bytes, ..settings(dir.path()) }, false));
    rigs.into_iter().zip(1..).for_each(|(mut rig, seed)| drop(rig.ask(&prompt(&[&message(seed, 3500)]), 1)));
    let bytes: u64 = files(dir.path(), "page").iter().map(|file| file.metadata().unwrap().len()).sum();
    assert!((most_bytes * 3 / 4..=most_bytes).contains(&bytes), "{bytes}");
}

#[test]
fn a_conversation_keeps_three_snapshots_on_disk() {
    let dir = TempDir::new().unwrap();
    let (mut rig, mut history) = (start(settings(dir.path()), true), conversation(1));
    for turn in 0..8 {
        let (reply, _) = rig.ask(&history, 30);
        history = prompt(&[&history, &reply, &message(3 + turn, 50)]);
        // The writer may be behind, and the next turn goes by what it has written.
        drop(rig);
        rig = start(settings(dir.path()), true);
    }
    assert_eq!(files(dir.path(), "tail").len(), 3);
}

#[test]
fn a_damaged_or_foreign_file_is_a_miss_and_is_written_again() {
    let damages: [fn(&Path, &Path); 6] = [
        |file, _| fs::write(file, b"").unwrap(),
        |file, _| fs::write(file, &fs::read(file).unwrap()[..100]).unwrap(),
        |file, _| fs::write(file, [fs::read(file).unwrap(), vec![0]].concat()).unwrap(),
        |file, other| _ = fs::copy(other, file).unwrap(),
        |file, _| fs::remove_file(file).unwrap(),
        |file, _| {
            let mut bytes = fs::read(file).unwrap();
            bytes[70] ^= 1;
            fs::write(file, bytes).unwrap();
        },
    ];
    for (damage, kind) in damages.into_iter().flat_map(|damage| ["page", "tail"].map(|kind| (damage, kind))) {
        on_both(|dir, recurrent| {
            let text = conversation(1);
            start(settings(dir), recurrent).ask(&text, 1);
            let mut rig = start(settings(dir), recurrent);
            let (file, other) = (files(dir, kind).remove(0), files(dir, "page").remove(1));
            let sound = fs::read(&file).unwrap();
            damage(&file, &other);
            let longer = [&text[..], &[4]].concat();
            assert!(rig.ask(&longer, 1).1 > 4);
            drop(rig);
            // A tail has slots after its tokens, which may hold anything.
            assert!(kind == "tail" || fs::read(&file).unwrap() == sound);
            assert!(start(settings(dir), recurrent).ask(&[&longer[..], &[5]].concat(), 1).1 <= 5);
        });
    }
}

#[test]
fn other_weights_find_nothing_and_share_the_budget() {
    on_both(|dir, recurrent| {
        let size = || {
            ["page", "tail"]
                .iter()
                .flat_map(|kind| files(dir, kind))
                .map(|file| file.metadata().unwrap().len())
                .sum::<u64>()
        };
        let text = conversation(1);
        start(settings(dir), recurrent).ask(&text, 1);
        // A scripted snapshot is counted at its largest before it is saved.
        let most_bytes: u64 = size() + keeping(recurrent).home_bytes as u64 + 1000;
        let model = |identity: u8| DiskSettings { identity: vec![identity], most_bytes, ..settings(dir) };
        for identity in 0..5 {
            assert_eq!(start(model(identity), recurrent).ask(&text, 1).1, text.len());
            assert!(size() <= most_bytes);
        }
        assert!(start(model(4), recurrent).ask(&text, 1).1 < PAGE_SLOTS);
        assert!(start(settings(dir), recurrent).ask(&text, 1).1 > 900);
    });
}

#[test]
fn a_full_or_unusable_disk_stops_only_the_saving() {
    on_both(|dir, recurrent| {
        fs::write(dir.join("file.txt"), "").unwrap();
        for settings in [DiskSettings { spare_bytes: 1 << 60, ..settings(dir) }, settings(&dir.join("file.txt"))] {
            let mut rig = start(settings, recurrent);
            rig.ask(&conversation(1), 5);
            assert!(rig.ask(&conversation(1), 5).1 <= 3);
            drop(rig);
            assert_eq!(files(dir, "page"), [] as [PathBuf; 0]);
        }
    });
}

/// Later releases must read what this one wrote.
#[test]
fn the_format_is_as_documented() {
    let dir = TempDir::new().unwrap();
    start(settings(dir.path()), false).ask(&Vec::from_iter((0..64).map(|token| token % 15)), 1);
    let [file] = &files(dir.path(), "page")[..] else { panic!("one page") };
    let header: String = fs::read(file).unwrap()[..56].iter().map(|byte| format!("{byte:02x}")).collect();
    assert!(file.ends_with("prefixes-v1/1e312068d04283985e6f3b6be6dd76e4/9831707711dda942d758ba60c9c8427b.page"));
    let fields = [
        "5446535441544531",
        "9831707711dda942d758ba60c9c8427b",
        "0001000000000000",
        "0000000000000000",
        "59d5b8d468054e24788a4fb193238960",
    ];
    assert_eq!(header, fields.concat());
}

proptest! {
    #![proptest_config(seeded(25))]

    #[test]
    fn two_servers_share_a_small_folder(days in [arrivals(), arrivals()], recurrent in any::<bool>(), kib in 1..60u64) {
        let dir = TempDir::new().unwrap();
        let capacity = Capacity { rows: 40, slots: 6 * PAGE_SLOTS, pages: 8, sequences: 3, ..roomy() };
        let keeping = Keeping { home_bytes: usize::from(recurrent) * 4 * capacity.slots, ..keeping(recurrent) };
        let policy = Policy { keeping, disk: Some(DiskSettings { most_bytes: kib << 10, ..settings(dir.path()) }), ..Policy::default() };
        std::thread::scope(|scope| {
            for first in 0..2 {
                let (days, policy) = (&days, &policy);
                scope.spawn(move || {
                    for day in [first, 1 - first, first] {
                        let mut rig = Rig::new(capacity, policy.clone());
                        simulate(&mut rig, &days[day]);
                        rig.assert_nothing_leaks(capacity);
                    }
                });
            }
        });
    }
}
