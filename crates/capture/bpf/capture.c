/* SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
 *
 * The hooks. Each gets the arguments of the tracepoint or the function that its section names, and src/kernel/hooks.rs
 * lists them. The kernel lets only programs under a licence like its own read its memory, so this folder has both. */

#include "network.h"

const char LICENSE[] SECTION("license") = "GPL";

/* System calls */

SECTION("tp_btf/sys_enter") int on_sys_enter(const u64 *arguments)
{
    const struct pt_regs *registers = (const void *)arguments[0];
    struct task_struct *task = current_task();
    bool is_32_bit = is_32_bit_call(task);
    u32 number = (u32)arguments[1], treatment = treatment_of(number, is_32_bit);
    if (!(treatment & WATCH) && (!(treatment & RECORD) || is_ours(task)))
        return 0;
    struct notes *notes = notes_to_begin();
    if (!notes)
        return 0;
    begin_call(notes, number, is_32_bit);
    read_arguments(notes->call.arguments, registers, is_32_bit);
    if (treatment & NEVER_RETURNS) {
        notes->call.marks |= MARK_NO_RESULT;
        struct draft *draft = draft_of(DRAFT_OF_TRACEPOINTS);
        if (draft)
            record_call(draft, notes, 0, 0);
        end_call(notes);
    }
    return 0;
}

SECTION("tp_btf/sys_exit") int on_sys_exit(const u64 *arguments)
{
    struct notes *notes = notes_in_call();
    if (notes)
        finish_call(DRAFT_OF_TRACEPOINTS, notes, notes->call.marks & MARK_32_BIT ? (int)arguments[1] : (s64)arguments[1]);
    return 0;
}

/* io_uring. An operation is recorded as the system call that does the same. */

SECTION("fentry/io_issue_sqe") int on_ring_issue(const u64 *arguments)
{
    const struct io_kiocb *request = (const void *)arguments[0];
    const struct settings *current = current_settings();
    struct notes *notes = notes_to_begin();
    u64 operation = request->opcode;
    OPAQUE(operation);
    if (!current || !notes || operation >= RING_OPERATIONS)
        return 0;
    notes->outer_call = notes->call;
    begin_call(notes, current->ring_calls[operation], 0);
    notes->call.ring_operation = (u32)operation + 1;
    notes->call.arguments[0] = (u32)request->cqe.fd;
    if (notes->call.treatment & (WRITES_BUFFER | WRITES_VECTOR)) {
        const struct io_rw *transfer = (const void *)request;
        notes->call.arguments[1] = READ(transfer->addr);
        notes->call.arguments[2] = READ(transfer->len);
    }
    return 0;
}

SECTION("fexit/io_issue_sqe") int on_ring_issued(const u64 *arguments)
{
    const struct io_kiocb *request = (const void *)arguments[0];
    int outcome = (int)arguments[2];
    struct notes *notes = notes_in_call();
    if (!notes || !notes->call.ring_operation)
        return 0;
    /* It will be issued again. But a connection has been begun, and might never end. */
    if (outcome == -EAGAIN && !(notes->call.found & FOUND_NETWORK))
        end_call(notes);
    else
        finish_call(DRAFT_OF_RING, notes, outcome == -EAGAIN ? -EINPROGRESS : outcome < 0 ? outcome : request->cqe.res);
    notes->call = notes->outer_call;
    return 0;
}

/* Programs, credentials, logins and modules */

SECTION("tp_btf/sched_process_exec") int on_exec(const u64 *arguments)
{
    const struct linux_binprm *program = (const void *)arguments[2];
    const struct settings *current = current_settings();
    struct draft *draft = draft_of(DRAFT_OF_TRACEPOINTS);
    struct notes *notes = notes_to_begin();
    if (!current || !draft || !notes)
        return 0;
    /* The kernel starts some programs itself, such as the one in core_pattern. */
    if (!notes->call.began)
        begin_call(notes, current->exec_number, 0);
    notes->call.found |= FOUND_EXEC;
    notes->argument_count = (u32)program->argc;
    record_call(draft, notes, 0, MARK_EXEC);
    end_call(notes);
    /* Whatever one of our processes has become, it is no longer ours. */
    if (is_process(current_task(), WORD_NODE))
        set_word(WORD_NODE_SINCE, 0);
    if (is_process(current_task(), WORD_HELPER))
        set_word(WORD_HELPER_SINCE, 0);
    return 0;
}

INLINE u64 capabilities(const kernel_cap_t *set)
{
    u64 bits = 0;
    read_kernel(&bits, sizeof bits, set);
    return bits;
}

/* In whatever call it happens, which an exploit may choose. */
SECTION("fentry/commit_creds") int on_credentials(const u64 *arguments)
{
    const struct cred *new = (const void *)arguments[0], *old = current_task()->cred;
    u32 changed = (new->uid.val ^ old->uid.val) | (new->euid.val ^ old->euid.val) | (new->suid.val ^ old->suid.val) |
                  (new->gid.val ^ old->gid.val) | (new->egid.val ^ old->egid.val) | (new->sgid.val ^ old->sgid.val) |
                  (new->fsuid.val ^ old->fsuid.val) | (new->fsgid.val ^ old->fsgid.val);
    u64 gained = capabilities(&new->cap_permitted) & ~capabilities(&old->cap_permitted);
    struct notes *notes = changed || gained ? notes_of_any_call() : NULL;
    if (!notes || (notes->call.found & FOUND_NEW_IDS))
        return 0;
    notes->call.found |= FOUND_NEW_IDS;
    notes->old_ids[0] = old->uid.val;
    notes->old_ids[1] = old->gid.val;
    notes->old_ids[2] = old->euid.val;
    notes->old_ids[3] = old->egid.val;
    return 0;
}

SECTION("fentry/audit_set_loginuid") int on_login(void)
{
    struct notes *notes = notes_of_any_call();
    if (notes) {
        notes->call.found |= FOUND_LOGIN;
        notes->old_login[0] = current_task()->loginuid.val;
        notes->old_login[1] = current_task()->sessionid;
    }
    return 0;
}

SECTION("tp_btf/module_load") int on_module(const u64 *arguments)
{
    const struct module *module = (const void *)arguments[0];
    struct notes *notes = notes_of_any_call();
    if (notes) {
        notes->call.found |= FOUND_MODULE;
        read_kernel(notes->module, sizeof notes->module, module->name);
    }
    return 0;
}

INLINE bool may_write_audit_records(const struct cred *ids)
{
    return (capabilities(&ids->cap_effective) >> CAP_AUDIT_WRITE & 1) && ids->user_ns->level == 0;
}

/* What PAM, sshd and sudo tell the audit subsystem. They do so whether or not auditing is on. */
SECTION("fentry/security_netlink_send") int on_audit_message(const u64 *arguments)
{
    const struct sock *socket = (const void *)arguments[0];
    const struct sk_buff *packet = (const void *)arguments[1];
    struct { u32 length; u16 type, flags; u32 sequence, port; } head = {0};
    if (socket->sk_protocol != NETLINK_AUDIT || read_kernel(&head, sizeof head, packet->data) != 0)
        return 0;
    bool is_users = head.type == 1005 || (head.type >= 1100 && head.type < 1200) || (head.type >= 2100 && head.type < 3000);
    /* As the kernel does, or a user could give a socket to a setuid program as its output. */
    bool is_allowed = may_write_audit_records(current_task()->cred) && may_write_audit_records(socket->sk_socket->file->f_cred);
    u64 length = head.length;
    struct draft *draft = draft_of(DRAFT_OF_MESSAGE);
    if (!is_users || !is_allowed || length <= sizeof head || length > packet->len || !draft)
        return 0;
    length -= sizeof head;
    begin_event(draft, MARK_MESSAGE, head.type);
    const u8 *text = READ(packet->data) + sizeof head;
    add_part(draft, PART_TEXT, length > PART_BYTES ? PART_IS_CUT : 0, text, LEAST(length, PART_BYTES));
    submit(draft, 1);
    return 0;
}

/* Files */

SECTION("fentry/security_file_open") int on_open(const u64 *arguments)
{
    const struct file *file = (const void *)arguments[0];
    struct notes *notes = notes_in_call();
    if (!notes) {
        /* The helper opens a file each second, to see that the hooks still run. */
        if (is_process(current_task(), WORD_HELPER))
            count(WORD_PROBES);
        return 0;
    }
    if (notes->call.ring_operation)
        notes->call.arguments[2] = file->f_flags;
    note_file(file->f_path.mnt, file->f_path.dentry, FILE_USED);
    return 0;
}

/* Every read and write passes here. */
SECTION("fentry/security_file_permission") int on_transfer(const u64 *arguments)
{
    const struct file *file = (const void *)arguments[0];
    u16 set = options();
    bool may_be_log = (set & HAS_LOGS) && (arguments[1] & MAY_WRITE);
    if (!(may_be_log || (set & FILTERS_PATHS)) || (file->f_inode->i_mode & FILE_TYPE) != REGULAR_FILE)
        return 0;
    struct notes *notes = may_be_log && !is_ours(current_task()) ? notes_of_any_call() : notes_in_call();
    if (!notes || notes->file_count || (notes->call.found & FOUND_LOG))
        return 0;
    struct name *name = name_of_open_file(notes);
    name_file(name, file->f_path.mnt, file->f_path.dentry);
    judge_file(notes, name);
    if (may_be_log && !(name->marks & PART_IS_CUT) && rule_for(&logs, name) == WANTED) {
        notes->call.found |= FOUND_LOG;
        name->marks |= is_named_by_host(name) ? 0 : PART_IS_NAMED_BY_USER;
    }
    return 0;
}

/* If no other hook has found a file: the call has failed early, or it is none that those hooks see. */
SECTION("fentry/putname") int on_name(const u64 *arguments)
{
    const struct filename *name = (const void *)arguments[0];
    struct notes *notes = notes_in_call();
    if (notes && !(notes->call.found & (FOUND_IGNORED_FILE | FOUND_WANTED_FILE)))
        note_bare_name(notes, READ(name->name));
    return 0;
}

INLINE int note_path(const u64 *arguments)
{
    const struct path *path = (const void *)arguments[0];
    struct notes *notes = notes_in_call();
    /* The name has been looked up and let go by now, and this is the same file. */
    if (notes && (notes->call.found & FOUND_BARE_NAME)) {
        notes->call.found &= ~(u32)FOUND_BARE_NAME;
        notes->file_count = 0;
    }
    note_file(path->mnt, path->dentry, FILE_USED);
    return 0;
}

INLINE int note_entry(u64 folder, u64 entry, u32 role)
{
    note_file(((const struct path *)folder)->mnt, (struct dentry *)entry, role);
    return 0;
}

SECTION("fentry/security_path_truncate") int on_truncate(const u64 *arguments)
{
    return note_path(arguments);
}

SECTION("fentry/security_path_chmod") int on_chmod(const u64 *arguments)
{
    return note_path(arguments);
}

SECTION("fentry/security_path_chown") int on_chown(const u64 *arguments)
{
    return note_path(arguments);
}

SECTION("fentry/security_path_mknod") int on_mknod(const u64 *arguments)
{
    return note_entry(arguments[0], arguments[1], FILE_CREATED);
}

SECTION("fentry/security_path_mkdir") int on_mkdir(const u64 *arguments)
{
    return note_entry(arguments[0], arguments[1], FILE_CREATED);
}

SECTION("fentry/security_path_unlink") int on_unlink(const u64 *arguments)
{
    return note_entry(arguments[0], arguments[1], FILE_DELETED);
}

SECTION("fentry/security_path_rmdir") int on_rmdir(const u64 *arguments)
{
    return note_entry(arguments[0], arguments[1], FILE_DELETED);
}

SECTION("fentry/security_path_rename") int on_rename(const u64 *arguments)
{
    note_entry(arguments[0], arguments[1], FILE_DELETED);
    return note_entry(arguments[2], arguments[3], FILE_CREATED);
}

SECTION("fentry/security_path_link") int on_link(const u64 *arguments)
{
    note_entry(arguments[1], arguments[0], FILE_USED);
    return note_entry(arguments[1], arguments[2], FILE_CREATED);
}

SECTION("fentry/security_path_symlink") int on_symlink(const u64 *arguments)
{
    struct notes *notes = notes_in_call();
    if (notes)
        note_bare_name(notes, (const char *)arguments[2]);
    return note_entry(arguments[0], arguments[1], FILE_CREATED);
}

/* The network */

INLINE int note_given_address(const u64 *arguments)
{
    struct sock *socket = ((const struct socket *)arguments[0])->sk;
    struct notes *notes = notes_for_peer(watches_network(socket), DRAFTS);
    if (notes)
        note_address(notes, socket, (const void *)arguments[1], (u32)arguments[2]);
    return 0;
}

SECTION("fentry/security_socket_connect") int on_connect(const u64 *arguments)
{
    return note_given_address(arguments);
}

SECTION("fentry/security_socket_bind") int on_bind(const u64 *arguments)
{
    return note_given_address(arguments);
}

/* With the peer's address, even if the program did not ask for it. */
SECTION("fexit/inet_accept") int on_accept(const u64 *arguments)
{
    struct sock *socket = ((const struct socket *)arguments[1])->sk;
    struct notes *notes = socket ? notes_for_peer(watches_network(socket), DRAFT_OF_ACCEPT) : NULL;
    struct internet_address peer = {0};
    if (notes) {
        read_peer(&peer, socket);
        note_address(notes, socket, &peer, size_of(&peer));
    }
    return 0;
}

SECTION("fentry/security_socket_sendmsg") int on_send(const u64 *arguments)
{
    struct sock *socket = ((const struct socket *)arguments[0])->sk;
    const struct msghdr *message = (const void *)arguments[1];
    u64 length = message->msg_name ? (u32)message->msg_namelen : 0;
    /* A stream with an address is TCP Fast Open. */
    if (!length && (!is_internet(socket) || socket->sk_type == SOCK_STREAM))
        return 0;
    struct flow flow = {.socket = inode_of(socket)};
    if (length)
        read_kernel(&flow.peer, length < WITHOUT_SCOPE ? WITHOUT_PADDING : WITHOUT_SCOPE, READ(message->msg_name));
    else
        read_peer(&flow.peer, socket);
    bool is_news = watches_network(socket) && is_new_flow(&flow);
    struct notes *notes = is_news || length ? notes_for_peer(is_news, DRAFT_OF_SEND) : NULL;
    if (notes && length)
        note_address(notes, socket, READ(message->msg_name), length);
    else if (notes)
        note_address(notes, socket, &flow.peer, size_of(&flow.peer));
    return 0;
}

SECTION("fentry/skb_consume_udp") int on_datagram(const u64 *arguments)
{
    struct sock *socket = (void *)arguments[0];
    const struct sk_buff *packet = (const void *)arguments[1];
    const u8 *head = READ(packet->head), *internet = head + packet->network_header;
    struct flow flow = {.socket = inode_of(socket), .is_incoming = 1};
    u8 version = 0;
    read_kernel(&version, 1, internet);
    read_kernel(&flow.peer.port, 2, head + packet->transport_header);
    flow.peer.family = version >> 4 == 4 ? AF_INET : AF_INET6;
    if (flow.peer.family == AF_INET)
        read_kernel(&flow.peer.flow_label, 4, internet + 12);
    else
        read_kernel(flow.peer.address, 16, internet + 8);
    struct notes *notes = notes_for_peer(watches_network(socket) && is_new_flow(&flow), DRAFT_OF_RECEIVE);
    if (notes)
        note_address(notes, socket, &flow.peer, size_of(&flow.peer));
    return 0;
}
