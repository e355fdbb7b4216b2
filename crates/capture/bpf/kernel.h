/* What the programs use of the kernel. Each struct names only the fields that are read, and the loader finds their
 * places in the running kernel's BTF. So no kernel header is needed. */

#pragma once

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long s64;
typedef _Bool bool;

#define NULL ((void *)0)
#define SECTION(name) __attribute__((section(name), used))
#define INLINE static inline __attribute__((always_inline))
#define FUNCTION static __attribute__((noinline))
/* Keeps the compiler from checking one copy of a number and using another, which the verifier would refuse. */
#define OPAQUE(number) __asm__ volatile("" : "+r"(number))
#define LEAST(one, other) ((one) < (other) ? (one) : (other))
#define HAS_FIELD(field) __builtin_preserve_field_info(field, 2)
#define OFFSET_OF(type, field) __builtin_preserve_field_info(((type *)0)->field, 0)
/* Reads a number or a pointer through one that the verifier knows nothing of. It gives zero if the memory is gone. */
#define READ(field)                                                                                                    \
    ({                                                                                                                 \
        u64 bytes_ = 0;                                                                                                \
        read_kernel(&bytes_, sizeof(__typeof__(field)), &(field));                                                     \
        (__typeof__(field))bytes_;                                                                                     \
    })

/* A map's properties are spelled as types. */
#define NUMBER(property, number) int(*property)[number]
#define TYPE(property, type) __typeof__(type) *property

enum { MAP_HASH = 1, MAP_ARRAY = 2, MAP_ARRAY_FOR_EACH_CPU = 6, MAP_LRU = 9, MAP_TRIE = 11, MAP_RING = 27, MAP_TASKS = 29 };
enum { NOT_PREALLOCATED = 1, CREATE_IF_ABSENT = 1, WAKE_NOBODY = 1 };
enum { RING_USED = 0, RING_SIZE = 1, RING_CONSUMED = 2, RING_PRODUCED = 3 };

static void *(*const look_up)(void *map, const void *key) = (void *)1;
static long (*const store)(void *map, const void *key, const void *value, u64 flags) = (void *)2;
static u64 (*const monotonic_nanos)(void) = (void *)5;
static long (*const current_name)(void *to, u32 size) = (void *)16;
static long (*const read_user)(void *to, u64 size, const void *from) = (void *)112;
static long (*const read_kernel)(void *to, u64 size, const void *from) = (void *)113;
static long (*const read_kernel_string)(void *to, u32 size, const void *from) = (void *)115;
static long (*const ring_output)(void *ring, const void *bytes, u64 size, u64 flags) = (void *)130;
static u64 (*const ring_query)(void *ring, u64 what) = (void *)134;
static void *(*const task_storage)(void *map, void *task, void *first_value, u64 flags) = (void *)156;
static struct task_struct *(*const current_task)(void) = (void *)158;
static struct pt_regs *(*const registers_of)(struct task_struct *task) = (void *)175;
static long (*const repeat)(u32 at_most, void *step, void *context, u64 flags) = (void *)181;

enum { GO_ON = 0, STOP = 1 };
enum { EAGAIN = 11, EINPROGRESS = 115 };
enum { AF_INET = 2, AF_INET6 = 10, AF_NETLINK = 16, NETLINK_AUDIT = 9, SOCK_STREAM = 1 };
enum { MAY_WRITE = 2, FILE_TYPE = 0170000, REGULAR_FILE = 0100000, CAP_AUDIT_WRITE = 29 };
enum { PF_IO_WORKER = 0x10, PF_KTHREAD = 0x200000, NO_LOGIN = -1 };

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)

typedef struct { u32 val; } kuid_t;
typedef struct { u32 val; } kgid_t;
typedef struct { u64 val; } kernel_cap_t;

struct user_namespace { int level; };
struct cred {
    kuid_t uid, euid, suid, fsuid;
    kgid_t gid, egid, sgid, fsgid;
    kernel_cap_t cap_permitted, cap_effective;
    struct user_namespace *user_ns;
};

struct super_block { u32 s_dev; };
struct inode {
    u16 i_mode;
    kuid_t i_uid;
    kgid_t i_gid;
    struct super_block *i_sb;
    unsigned long i_ino;
    u32 i_rdev;
};
struct qstr { u32 len; const u8 *name; };
struct hlist_bl_node { struct hlist_bl_node **pprev; };
struct dentry { struct hlist_bl_node d_hash; struct dentry *d_parent; struct qstr d_name; struct inode *d_inode; };
struct vfsmount { struct dentry *mnt_root; };
struct mnt_namespace { struct user_namespace *user_ns; };
struct mount { struct mount *mnt_parent; struct dentry *mnt_mountpoint; struct vfsmount mnt; struct mnt_namespace *mnt_ns; };
struct path { struct vfsmount *mnt; struct dentry *dentry; };
struct file { struct path f_path; struct inode *f_inode; u32 f_flags; const struct cred *f_cred; };
struct filename { const char *name; };
struct fs_struct { struct path pwd; };
struct mm_struct { unsigned long arg_start, arg_end; struct file *exe_file; };
struct linux_binprm { int argc; };
struct module { char name[56]; };

/* Linux 6.15 renamed the field. */
struct kernfs_node { struct kernfs_node *parent; const char *name; u64 id; };
struct kernfs_node___renamed { struct kernfs_node *__parent; };
struct cgroup { struct kernfs_node *kn; };
struct css_set { struct cgroup *dfl_cgrp; };

struct pid { u32 level; };
struct tty_struct { char name[64]; };
struct signal_struct { struct tty_struct *tty; };
struct thread_info { unsigned long flags; u32 status; };
struct task_struct {
    struct thread_info thread_info;
    u32 flags;
    int tgid;
    struct task_struct *real_parent, *group_leader;
    struct pid *thread_pid;
    u64 start_time;
    const struct cred *cred;
    struct mm_struct *mm;
    struct fs_struct *fs;
    struct signal_struct *signal;
    struct css_set *cgroups;
    kuid_t loginuid;
    u32 sessionid;
};

struct in6_addr { u8 bytes[16]; };
struct sock_common {
    u32 skc_daddr, skc_rcv_saddr;
    u16 skc_dport, skc_num, skc_family;
    struct in6_addr skc_v6_daddr, skc_v6_rcv_saddr;
};
struct sock { struct sock_common __sk_common; u16 sk_type, sk_protocol; struct socket *sk_socket; };
struct socket { struct file *file; struct sock *sk; };
struct msghdr { void *msg_name; int msg_namelen; };
struct sk_buff { u32 len; u16 transport_header, network_header; u8 *head, *data; };

struct io_cqe { int res; int fd; };
struct io_kiocb { u8 opcode; struct io_cqe cqe; };
/* It lies at the beginning of a request to read or write. */
struct io_rw { u64 addr; u32 len; };

#if defined(FOR_X86_64)
struct pt_regs { unsigned long di, si, dx, r10, bx, cx, orig_ax; };
#elif defined(FOR_AARCH64)
struct pt_regs { u64 regs[31]; u64 orig_x0; int syscallno; };
#else
#error "custos-capture is for x86-64 and aarch64"
#endif

#pragma clang attribute pop

#if defined(FOR_X86_64)

INLINE bool is_32_bit_call(const struct task_struct *task)
{
    return task->thread_info.status & 2;
}

INLINE long call_number(const struct pt_regs *registers)
{
    return (int)registers->orig_ax;
}

INLINE void read_arguments(u64 arguments[4], const struct pt_regs *registers, bool is_32_bit)
{
    u64 di = registers->di, si = registers->si, dx = registers->dx;
    u64 r10 = registers->r10, bx = registers->bx, cx = registers->cx;
    arguments[0] = is_32_bit ? (u32)bx : di;
    arguments[1] = is_32_bit ? (u32)cx : si;
    arguments[2] = is_32_bit ? (u32)dx : dx;
    arguments[3] = is_32_bit ? (u32)si : r10;
}

#else

INLINE bool is_32_bit_call(const struct task_struct *task)
{
    return task->thread_info.flags & (1 << 22);
}

INLINE long call_number(const struct pt_regs *registers)
{
    return registers->syscallno;
}

INLINE void read_arguments(u64 arguments[4], const struct pt_regs *registers, bool is_32_bit)
{
    (void)is_32_bit;
    arguments[0] = registers->orig_x0;
    arguments[1] = registers->regs[1];
    arguments[2] = registers->regs[2];
    arguments[3] = registers->regs[3];
}

#endif
