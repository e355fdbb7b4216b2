/* Making events. */

#pragma once

#include "buffer.h"
#include "calls.h"

enum { EVENT_BYTES = 28 << 10, PART_BYTES = NAME_BYTES, LAST_PART_AT = EVENT_BYTES - PART_BYTES - sizeof(struct part) };
/* Of one write to a log. The steps suffice for that, in as many pieces as writev takes. */
enum { MAX_LOG_BYTES = 1 << 20, MAX_TEXT_STEPS = 4096 };

/* A hook on a function may be preempted, but the kernel never runs it twice at once on a CPU. So each of those has a draft
 * of its own. */
enum { DRAFT_OF_TRACEPOINTS, DRAFT_OF_RING, DRAFT_OF_SEND, DRAFT_OF_RECEIVE, DRAFT_OF_ACCEPT, DRAFT_OF_MESSAGE, DRAFTS };

/* Text that is still to be copied from the program's memory. */
struct text {
    u64 left;
    u64 piece, left_in_piece;
    /* Where the next piece is described, if the call was given a vector. */
    u64 vector;
    u32 part_at, may_span_events;
};

struct draft {
    u32 used;
    struct text text;
    struct name name;
    union {
        struct event event;
        u8 bytes[EVENT_BYTES];
    };
};

struct {
    NUMBER(type, MAP_ARRAY_FOR_EACH_CPU);
    NUMBER(max_entries, DRAFTS);
    TYPE(key, u32);
    TYPE(value, struct draft);
} drafts SECTION(".maps");

INLINE struct draft *draft_of(u32 index)
{
    return look_up(&drafts, &index);
}

FUNCTION void add_part(struct draft *draft, u8 kind, u8 marks, const void *bytes, u64 length)
{
    u64 used = draft->used;
    OPAQUE(used);
    OPAQUE(length);
    if (used > LAST_PART_AT || length > PART_BYTES)
        return;
    *(struct part *)&draft->bytes[used] = (struct part){.kind = kind, .marks = marks, .length = (u16)length};
    read_kernel(&draft->bytes[used + sizeof(struct part)], length, bytes);
    draft->used = (u32)(used + sizeof(struct part) + length);
}

FUNCTION void add_name(struct draft *draft, u8 kind, const struct name *name, bool is_copy)
{
    u64 start = name->start;
    OPAQUE(start);
    if (start > NAME_END)
        return;
    if (is_copy)
        add_part(draft, kind, (u8)name->marks, name->text, start);
    else
        add_part(draft, kind, (u8)name->marks, &name->text[start], NAME_END - start);
}

FUNCTION void submit(struct draft *draft, bool is_vital)
{
    u64 used = draft->used;
    OPAQUE(used);
    if (used <= EVENT_BYTES)
        put_in_buffer(&draft->event, used, is_vital);
}

/* With all that is said of the process. */
FUNCTION void begin_event(struct draft *draft, u32 marks, u32 number)
{
    const struct task_struct *task = current_task();
    const struct cred *ids = task->cred;
    struct event *event = &draft->event;
    draft->used = sizeof *event;
    event->began = monotonic_nanos();
    event->result = 0;
    event->marks = marks | (task->thread_pid->level > 0 ? MARK_IN_CONTAINER : 0);
    event->number = number;
    event->pid = (u32)task->tgid;
    event->parent = (u32)task->real_parent->tgid;
    event->login_user = task->loginuid.val;
    event->session = task->sessionid;
    event->uid = ids->uid.val;
    event->gid = ids->gid.val;
    event->euid = ids->euid.val;
    event->suid = ids->suid.val;
    event->fsuid = ids->fsuid.val;
    event->egid = ids->egid.val;
    event->sgid = ids->sgid.val;
    event->fsgid = ids->fsgid.val;
    current_name(event->name, sizeof event->name);

    struct file *program = task->mm->exe_file;
    if (program) {
        name_file(&draft->name, program->f_path.mnt, program->f_path.dentry);
        add_name(draft, PART_PROGRAM, &draft->name, 0);
    }
    struct tty_struct *terminal = task->signal->tty;
    if (terminal)
        add_part(draft, PART_TERMINAL, 0, terminal->name, 16);
    if (event->marks & (MARK_IN_CONTAINER | MARK_EXEC)) {
        name_cgroup(&draft->name);
        add_name(draft, PART_CGROUP, &draft->name, 0);
    }
}

/* The text is an event's last part. */
FUNCTION void end_text(struct draft *draft)
{
    u64 at = draft->text.part_at;
    OPAQUE(at);
    if (at > LAST_PART_AT)
        return;
    struct part *part = (struct part *)&draft->bytes[at];
    part->length = (u16)(draft->used - at - sizeof *part);
    part->marks = draft->text.left ? PART_IS_CUT : 0;
}

INLINE long next_piece(struct text *text, bool is_32_bit)
{
    u64 wide[2] = {0};
    u32 narrow[2] = {0};
    const void *from = (const void *)text->vector;
    if (!from || (is_32_bit ? read_user(narrow, sizeof narrow, from) : read_user(wide, sizeof wide, from)) != 0)
        return STOP;
    text->piece = wide[0] | narrow[0];
    text->left_in_piece = wide[1] | narrow[1];
    text->vector += is_32_bit ? sizeof narrow : sizeof wide;
    return GO_ON;
}

static long copy_text(u32 step, struct draft **context)
{
    (void)step;
    struct draft *draft = *context;
    struct text *text = &draft->text;
    if (!text->left)
        return STOP;
    if (!text->left_in_piece)
        return next_piece(text, draft->event.marks & MARK_32_BIT);
    u64 used = draft->used, length = LEAST(LEAST(text->left, text->left_in_piece), PART_BYTES);
    OPAQUE(used);
    OPAQUE(length);
    if (used > EVENT_BYTES - PART_BYTES) {
        if (!text->may_span_events)
            return STOP;
        end_text(draft);
        submit(draft, 0);
        draft->used = text->part_at + sizeof(struct part);
        return GO_ON;
    }
    if (length > PART_BYTES || read_user(&draft->bytes[used], length, (const void *)text->piece) != 0)
        return STOP;
    draft->used += (u32)length;
    text->piece += length;
    text->left_in_piece -= length;
    text->left -= length;
    return GO_ON;
}

/* Of `draft->text`. */
FUNCTION void add_text(struct draft *draft)
{
    draft->text.part_at = draft->used;
    add_part(draft, PART_TEXT, 0, draft, 0);
    repeat(MAX_TEXT_STEPS, copy_text, &draft, 0);
    end_text(draft);
}

/* The kernel has just put them on the new stack, and the program has not run yet. */
INLINE void add_arguments(struct draft *draft, const struct notes *notes)
{
    const struct mm_struct *memory = current_task()->mm;
    u64 start = memory->arg_start, length = memory->arg_end - start;
    add_part(draft, PART_ARGUMENT_COUNT, 0, &notes->argument_count, sizeof notes->argument_count);
    draft->text = (struct text){.left = length, .piece = start, .left_in_piece = length};
    add_text(draft);
}

FUNCTION void add_local_end(struct draft *draft, struct sock *socket)
{
    struct local_end end = {
        .family = READ(socket->__sk_common.skc_family),
        .protocol = READ(socket->sk_protocol),
        .port = READ(socket->__sk_common.skc_num),
    };
    if (end.family == AF_INET)
        read_kernel(end.address, 4, &socket->__sk_common.skc_rcv_saddr);
    else if (HAS_FIELD(socket->__sk_common.skc_v6_rcv_saddr))
        read_kernel(end.address, 16, &socket->__sk_common.skc_v6_rcv_saddr);
    add_part(draft, PART_LOCAL_END, 0, &end, sizeof end);
}

FUNCTION void add_files(struct draft *draft, const struct notes *notes)
{
#pragma unroll
    for (u32 index = 0; index < MAX_FILES && index < notes->file_count; index++) {
        const struct noted_file *file = &notes->files[index];
        add_part(draft, PART_FILE, 0, &file->facts, sizeof file->facts);
        add_name(draft, PART_NAME, &file->name, file->facts.role == FILE_ONLY_NAMED);
    }
    if (notes->call.found & (FOUND_BARE_NAME | FOUND_EXEC)) {
        const struct fs_struct *folders = current_task()->fs;
        name_file(&draft->name, folders->pwd.mnt, folders->pwd.dentry);
        add_name(draft, PART_FOLDER, &draft->name, 0);
    }
}

FUNCTION void add_findings(struct draft *draft, const struct notes *notes)
{
    const struct call *call = &notes->call;
    if (notes->address_length)
        add_part(draft, PART_PEER, 0, notes->address, notes->address_length);
    if (notes->socket)
        add_local_end(draft, notes->socket);
    if (call->found & FOUND_NEW_IDS)
        add_part(draft, PART_OLD_IDS, 0, notes->old_ids, sizeof notes->old_ids);
    if (call->found & FOUND_LOGIN)
        add_part(draft, PART_OLD_LOGIN, 0, notes->old_login, sizeof notes->old_login);
    if (call->found & FOUND_MODULE)
        add_part(draft, PART_MODULE, 0, notes->module, sizeof notes->module);
    if (call->ring_operation)
        add_part(draft, PART_RING_OPERATION, 0, &call->ring_operation, sizeof call->ring_operation);
}

FUNCTION bool passes_filters(struct draft *draft, struct notes *notes)
{
    return is_to_be_recorded(notes, &draft->name);
}

/* `marks` are added to the call's own. */
FUNCTION void record_call(struct draft *draft, struct notes *notes, s64 result, u32 marks)
{
    const struct call *call = &notes->call;
    if (!passes_filters(draft, notes))
        return;
    begin_event(draft, call->marks | marks, call->number);
    draft->event.began = call->began;
    draft->event.result = result;
    __builtin_memcpy(draft->event.arguments, call->arguments, sizeof call->arguments);
    add_files(draft, notes);
    add_findings(draft, notes);
    if (marks & MARK_EXEC)
        add_arguments(draft, notes);
    submit(draft, call->found & FOUND_VITAL);
}

/* Where the hook on reads and writes leaves the name of their file. */
INLINE struct name *name_of_open_file(struct notes *notes)
{
    return &notes->files[MAX_FILES - 1].name;
}

/* The kernel has just read these bytes, so they are in memory. Of a splice there is only the number. */
FUNCTION void record_log_text(struct draft *draft, struct notes *notes, u64 written)
{
    const struct call *call = &notes->call;
    u64 taken = LEAST(written, MAX_LOG_BYTES);
    begin_event(draft, call->marks | MARK_LOG_TEXT, call->number);
    add_name(draft, PART_NAME, name_of_open_file(notes), 0);
    draft->text = (struct text){
        .left = taken,
        .piece = call->arguments[1],
        .left_in_piece = call->treatment & WRITES_BUFFER ? taken : 0,
        .vector = call->treatment & WRITES_VECTOR ? call->arguments[1] : 0,
        .may_span_events = 1,
    };
    add_text(draft);
    draft->event.result = (s64)(written - taken + draft->text.left);
    submit(draft, 0);
}

INLINE void finish_call(u32 draft_index, struct notes *notes, s64 result)
{
    struct draft *draft = draft_of(draft_index);
    if (draft) {
        record_call(draft, notes, result, 0);
        if ((notes->call.found & FOUND_LOG) && result > 0)
            record_log_text(draft, notes, (u64)result);
    }
    end_call(notes);
}
