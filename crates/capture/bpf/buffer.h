/* Putting an event in the buffer, or counting it as dropped.
 *
 * The last quarter of the buffer is kept for vital events. Of that, one process may take a 32nd, one user's children of one
 * process an eighth, and one user half. So a flood of any kind leaves room for the others. */

#pragma once

#include "shared.h"

enum { SHARE_OF_PROCESS, SHARE_OF_CHILDREN, SHARE_OF_USER };

struct share {
    /* Where the buffer ended when it was first charged. Once that is freed, it begins anew. So the buffer can hold what
     * was charged in two turns, and each gets half of the share. */
    u64 until;
    u64 bytes;
};

struct {
    NUMBER(type, MAP_LRU);
    NUMBER(max_entries, 16384);
    TYPE(key, u64);
    TYPE(value, struct share);
} shares SECTION(".maps");

FUNCTION u64 taken_by(u64 owner)
{
    const struct share *share = look_up(&shares, &owner);
    return share && share->until > ring_query(&events, RING_CONSUMED) ? share->bytes : 0;
}

FUNCTION void charge(u64 owner, u64 size)
{
    const struct share *old = look_up(&shares, &owner);
    struct share share = {.until = ring_query(&events, RING_PRODUCED) + 1, .bytes = size};
    if (old && old->until > ring_query(&events, RING_CONSUMED))
        share = (struct share){.until = old->until, .bytes = old->bytes + size};
    store(&shares, &owner, &share, 0);
}

FUNCTION bool takes_from_reserve(const struct event *event, u64 size, u64 reserve)
{
    /* Whoever runs sudo again and again does not use up root's share. */
    u32 answerable = event->login_user == (u32)NO_LOGIN ? event->uid : event->login_user;
    u64 process = (u64)SHARE_OF_PROCESS << 62 | event->pid;
    u64 children = (u64)SHARE_OF_CHILDREN << 62 | (u64)event->parent << 32 | answerable;
    u64 user = (u64)SHARE_OF_USER << 62 | answerable;
    if (taken_by(process) >= reserve / 64 || taken_by(children) >= reserve / 16 || taken_by(user) >= reserve / 4)
        return 0;
    charge(process, size);
    charge(children, size);
    charge(user, size);
    return 1;
}

INLINE void put_in_buffer(struct event *event, u64 size, bool is_vital)
{
    u64 capacity = ring_query(&events, RING_SIZE), reserve = capacity / 4;
    bool has_room = ring_query(&events, RING_USED) + size <= capacity - reserve;
    if (!has_room && is_vital)
        has_room = takes_from_reserve(event, size, reserve);
    event->ended = monotonic_nanos();
    if (!has_room || ring_output(&events, event, size, WAKE_NOBODY) != 0) {
        count(WORD_DROPPED);
    } else if (word(WORD_IS_ASLEEP)) {
        u64 nothing = 0;
        set_word(WORD_IS_ASLEEP, 0);
        ring_output(&bell, &nothing, sizeof nothing, 0);
    }
}
