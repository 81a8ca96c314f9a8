/*
 * box_suite.h - the runtime contract, as tests. A program defines box_suite_ops, and lists these.
 */
#pragma once

#include "tests/support/box_rig.h"

extern const struct runtime_ops *box_suite_ops;

/* Declares `rig`, or skips the test. */
#define BOX_RIG(rig)                                                                               \
    AUTO(box_rig) rig = box_rig_new(box_suite_ops);                                                \
    if (!rig)                                                                                      \
    return

#define BOX_COMMAND_TESTS(X)                                                                       \
    X(test_command_gives_its_status_and_output)                                                    \
    X(test_command_gets_exactly_what_it_was_given)                                                 \
    X(test_command_that_cannot_start_says_why)                                                     \
    X(test_signal_reaches_the_process_group)                                                       \
    X(test_release_kills_unless_detached)                                                          \
    X(test_terminal_is_the_commands_own)                                                           \
    X(test_builtin_needs_nothing_of_the_image)

#define BOX_ISOLATION_TESTS(X)                                                                     \
    X(test_box_sees_nothing_of_the_node)                                                           \
    X(test_boxes_share_nothing)                                                                    \
    X(test_command_has_no_privilege)                                                               \
    X(test_setup_alone_has_power_over_files_and_ids)                                               \
    X(test_filter_refuses_dangerous_calls)                                                         \
    X(test_mounts_belong_to_the_login)                                                             \
    X(test_mounts_get_no_set_id_program)                                                           \
    X(test_mount_of_the_agents_files_is_refused)                                                   \
    X(test_links_do_not_redirect_a_mount_point)                                                    \
    X(test_memory_limit_takes_the_workload)                                                        \
    X(test_pids_limit_holds)                                                                       \
    X(test_cpus_limit_holds)                                                                       \
    X(test_disk_limit_holds_everywhere)

#define BOX_LIFE_TESTS(X)                                                                          \
    X(test_stop_keeps_files_over_many_cycles)                                                      \
    X(test_stop_keeps_files_on_a_limited_disk)                                                     \
    X(test_stop_asks_and_then_kills)                                                               \
    X(test_box_that_ends_by_itself_keeps_its_files)                                                \
    X(test_in_place_writes_to_the_root)                                                            \
    X(test_box_outlives_its_opener)                                                                \
    X(test_opener_killed_at_any_point_leaves_nothing)                                              \
    X(test_destroy_leaves_nothing)

#define BOX_TEST_DECLARE(name) void name(void);
#define BOX_TEST_ROW(name) { TEST(name) },
#define BOX_TESTS(X) BOX_COMMAND_TESTS(X) BOX_ISOLATION_TESTS(X) BOX_LIFE_TESTS(X)

BOX_TESTS(BOX_TEST_DECLARE)

/* A number of seconds to sleep that no other process has as an argument. The caller frees it. */
static inline char *sleep_mark(void)
{
    return g_strdup_printf("%d", g_random_int_range(100000000, 999999999));
}

#define WORDS(...) ((char **)(const char *[]){ __VA_ARGS__, NULL })
