//! A reader can save and resume from every position of a stream, whatever is written meanwhile.

use proptest::collection::vec;
use proptest::prelude::*;
use seqfeed::{Durability, Edit, Event, Positions, Request, Seqno};

use crate::support::{Mirror, Rig, next, tiny};

#[derive(Clone, Debug)]
enum Step {
    /// A key, and the length of its value unless it is deleted.
    Write(Vec<(u8, Option<usize>)>),
    Purge,
    Read,
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let change = (0..8_u8, proptest::option::weighted(0.75, 0..400_usize));
    let step = prop_oneof![
        6 => vec(change, 1..6).prop_map(Step::Write),
        1 => Just(Step::Purge),
        5 => Just(Step::Read),
    ];
    vec(step, 1..30)
}

fn write(rig: &Rig, changes: &[(u8, Option<usize>)]) {
    let value = [rig.partition(0).high_seqno().0 as u8; 400];
    let keys = Vec::from_iter(changes.iter().map(|&(key, _)| [key % 2, key]));
    let edits = changes.iter().zip(&keys).map(|(&(_, len), key)| match len {
        Some(len) => Edit::put(key, &value[..len]),
        None => Edit::delete(key),
    });
    rig.write(0, &Vec::from_iter(edits), Durability::Synced);
}

proptest! {
    #![proptest_config(crate::config(200))]

    #[test]
    fn a_reader_that_resumes_anywhere_ends_equal_to_the_store(
        steps in steps(),
        prefix in vec(0..2_u8, 0..=1),
        restarts: bool,
    ) {
        let request = |positions| Request::from_positions(positions).key_prefix(prefix.clone());
        let (rig, mut background) = Rig::stepped(tiny(1));
        let (mut stepper, mut mirror, mut saved) = (background.stepper(), Mirror::default(), Vec::new());
        let mut feed = rig.subscribe(request(Positions::new()));
        for step in steps {
            match step {
                Step::Write(changes) => write(&rig, &changes),
                Step::Purge => _ = rig.engine.purge(0, Seqno::MAX).unwrap(),
                Step::Read => {
                    let Some(event) = next(&mut feed, &mut stepper) else { continue };
                    let is_batch = matches!(event, Event::Batch(_));
                    mirror.handle(&mut feed, event);
                    saved.extend(is_batch.then(|| mirror.clone()));
                }
            }
        }

        let mut restarted = restarts.then(|| Rig::stepped_on(rig.store.after_crash(), tiny(1)));
        let (rig, mut stepper) = match &mut restarted {
            Some((rig, background)) => (&*rig, background.stepper()),
            None => (&rig, stepper),
        };
        let mut expected = rig.state();
        expected.retain(|(.., key), _| key.starts_with(&prefix));
        for mut mirror in saved {
            let positions = Positions::from_bytes(&mirror.positions.to_bytes()).unwrap();
            mirror.drain(&mut rig.subscribe(request(positions)), &mut stepper);
            prop_assert_eq!(&mirror.state, &expected);
            prop_assert_eq!(mirror.seqno(0), rig.partition(0).high_seqno().0);
        }
    }
}
