//! The checks of the link models themselves.

use kvferry_models::links::{self, LinkCase, LinkProperty};

#[test]
fn each_property_has_a_seeded_fault_and_each_hard_case_a_model() {
    for property in LinkProperty::ALL {
        assert!(links::FAULTS.iter().any(|fault| fault.breaks == property.name()), "{property:?}");
    }
    for case in LinkCase::ALL {
        assert!(links::MODELS.iter().any(|model| model.reaches.contains(case)), "{case:?}");
    }
}

#[test]
fn a_wrong_count_or_an_unreached_case_fails_a_model() {
    let mut model = *links::MODELS.iter().find(|model| model.name == "link-restart").unwrap();
    (model.states, model.reaches) = (1, &[LinkCase::Completed, LinkCase::Rejected]);
    let failed: Vec<_> = links::check(&model).violations.iter().map(|it| it.name).collect();
    assert_eq!(failed, [LinkCase::Rejected.name(), "state-count"]);
}
