/* The addresses that a call uses, and which of them are news. */

#pragma once

#include "events.h"

#define FLOW_NANOS (60 * 1000000000ull)

/* The layout of sockaddr_in6. That of sockaddr_in has the address where this has `flow_label`. */
struct internet_address {
    u16 family, port;
    u32 flow_label;
    u8 address[16];
    u32 scope;
};

/* What tells one peer from another, of a sockaddr_in and of a sockaddr_in6. */
enum { WITHOUT_PADDING = 8, WITHOUT_SCOPE = 24 };

struct flow {
    u64 socket;
    u32 process, is_incoming;
    struct internet_address peer;
    u32 padding;
};

/* When each was last recorded. */
struct {
    NUMBER(type, MAP_LRU);
    NUMBER(max_entries, 16384);
    TYPE(key, struct flow);
    TYPE(value, u64);
} flows SECTION(".maps");

INLINE bool is_internet(const struct sock *socket)
{
    u16 family = socket->__sk_common.skc_family;
    return family == AF_INET || family == AF_INET6;
}

/* A later socket may get the same memory, but not the same inode. */
INLINE u64 inode_of(const struct sock *socket)
{
    return socket->sk_socket->file->f_inode->i_ino;
}

INLINE u32 size_of(const struct internet_address *address)
{
    return address->family == AF_INET ? 16 : sizeof *address;
}

INLINE bool watches_network(const struct sock *socket)
{
    return is_internet(socket) && (options() & RECORDS_NETWORK) && !is_ours(current_task());
}

INLINE void read_peer(struct internet_address *peer, const struct sock *socket)
{
    peer->family = socket->__sk_common.skc_family;
    peer->port = socket->__sk_common.skc_dport;
    if (peer->family == AF_INET)
        peer->flow_label = socket->__sk_common.skc_daddr;
    else if (HAS_FIELD(socket->__sk_common.skc_v6_daddr))
        read_kernel(peer->address, sizeof peer->address, &socket->__sk_common.skc_v6_daddr);
}

/* A flow is recorded at its first datagram, and again each minute. */
INLINE bool is_new_flow(struct flow *flow)
{
    flow->process = (u32)current_task()->tgid;
    u64 now = monotonic_nanos();
    const u64 *last = look_up(&flows, flow);
    if (last && now - *last < FLOW_NANOS)
        return 0;
    store(&flows, flow, &now, 0);
    return 1;
}

/* One call can meet many peers, as sendmmsg does. Each but the last then gets an event that has no result. */
INLINE void make_room_for_peer(struct notes *notes, u32 draft_index)
{
    struct draft *draft = draft_of(draft_index);
    if (draft && notes->address_length && (notes->call.found & FOUND_NETWORK))
        record_call(draft, notes, 0, MARK_NO_RESULT);
}

INLINE void note_address(struct notes *notes, struct sock *socket, const void *address, u64 length)
{
    OPAQUE(length);
    if (length > ADDRESS_BYTES)
        return;
    read_kernel(notes->address, length, address);
    notes->address_length = (u32)length;
    notes->socket = is_internet(socket) ? socket : NULL;
}

/* The notes in which an address is to go, if any. */
INLINE struct notes *notes_for_peer(bool is_news, u32 draft_index)
{
    struct notes *notes = is_news ? notes_of_any_call() : notes_in_call();
    if (!notes || !is_news)
        return notes && !notes->address_length ? notes : NULL;
    if (draft_index < DRAFTS)
        make_room_for_peer(notes, draft_index);
    notes->call.found |= FOUND_NETWORK;
    return notes;
}
