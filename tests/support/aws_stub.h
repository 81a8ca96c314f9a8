/*
 * aws_stub.h - the AWS adapter in a world whose HTTP is a script, on simulated time.
 *
 * A request is one text: "METHOD URL", what it is signed with, its headers, and then its decoded
 * parameters, one to a line. A reply is picked by a glob pattern that matches any part of that.
 */
#pragma once

#include "providers/clouds/cloud.h"
#include "tests/support/unit.h"

#define STUB_ACCOUNT "111122223333"
#define STUB_START "2027-01-15T08:00:00Z"

/* The members of a tagSet. */
#define STUB_TAG(key, value) "<item><key>" key "</key><value>" value "</value></item>"
#define STUB_PROJECT_TAGS(owner)                                                                   \
    STUB_TAG("gpuprov:project", "llama") STUB_TAG("gpuprov:owner", owner)
#define STUB_CLUSTER_TAGS(owner) STUB_PROJECT_TAGS(owner) STUB_TAG("gpuprov:cluster", "train")
#define STUB_GROUP(id, vpc, tags, rules)                                                           \
    "<item><ownerId>" STUB_ACCOUNT "</ownerId><groupId>" id "</groupId><groupName>name-of-" id     \
    "</groupName><vpcId>" vpc "</vpcId><ipPermissions>" rules "</ipPermissions><tagSet>" tags      \
    "</tagSet></item>"
#define STUB_PORTS(protocol, first, last, sources)                                                 \
    "<item><ipProtocol>" protocol "</ipProtocol><fromPort>" first "</fromPort><toPort>" last       \
    "</toPort>" sources "</item>"
#define STUB_ALL_PORTS(sources) "<item><ipProtocol>-1</ipProtocol>" sources "</item>"
#define STUB_FROM_RANGE(range) "<ipRanges><item><cidrIp>" range "</cidrIp></item></ipRanges>"
#define STUB_FROM_GROUP(account, id)                                                               \
    "<groups><item><userId>" account "</userId><groupId>" id "</groupId></item></groups>"

struct aws_stub {
    struct world world;
    struct provider *provider;
    int64_t now_ms;
    struct identity identity; /* llama, train, owner me, attempt a1 */
    struct error err;         /* of the last call */
    struct spec *spec;

    GPtrArray *script;
    GPtrArray *requests;
    struct future *call;
    GPtrArray *arrays;
    GStringChunk *strings;
};

/* An empty account, and a key in the environment. The settings are JSON, or NULL. */
struct aws_stub *aws_stub_new(const char *settings);
/* On the real clock, for a test that starts programs. */
struct aws_stub *aws_stub_new_in_real_time(const char *settings);
void aws_stub_free(struct aws_stub *stub);
DEFINE_AUTO(aws_stub)

/*
 * Each adds a reply, which outranks those before it. The XML is what stands inside the action's
 * <ActionResponse>; a raw body is given as it is; a fault is the world's own failure.
 */
void stub_reply(struct aws_stub *stub, const char *pattern, const char *xml);
void stub_refuse(struct aws_stub *stub, const char *pattern, long status, const char *code,
                 const char *message);
void stub_raw(struct aws_stub *stub, const char *pattern, long status, const char *body);
void stub_fault(struct aws_stub *stub, const char *pattern, enum error_kind kind);
/* The reply that was added last is used only this often. */
void stub_times(struct aws_stub *stub, int times);

/*
 * Runs an operation, by default in us-east-1 and with the stub's identity. Gives its output, which
 * lasts until the next, or NULL. Only this operation's requests are kept.
 */
const struct cloud_output *stub_call(struct aws_stub *stub, enum cloud_op op,
                                     struct cloud_input input);
/* The actions that it asked for, but for GetCallerIdentity, in order and with a space between. */
const char *stub_actions(struct aws_stub *stub);
/* The last of its requests that matches, or NULL; and how many do. */
const char *stub_request(const struct aws_stub *stub, const char *pattern);
int stub_count(const struct aws_stub *stub, const char *pattern);

/* Reads the fields of a cluster on aws, as they stand inside YAML's braces. */
const struct cluster_spec *stub_cluster(struct aws_stub *stub, const char *fields);
/* An array of the arguments, which end in NULL, that lasts as long as the stub. */
const GPtrArray *stub_array(struct aws_stub *stub, const void *first, ...) G_GNUC_NULL_TERMINATED;
/* A text that lasts as long as the stub. */
const char *stub_printf(struct aws_stub *stub, const char *format, ...) G_GNUC_PRINTF(2, 3);
const char *stub_join(struct aws_stub *stub, const GPtrArray *strings);

#define ASSERT_SENT(stub, pattern, part) ASSERT_CONTAINS(stub_request(stub, pattern), part)
#define ASSERT_FAILED(stub, expected_kind, part)                                                   \
    do {                                                                                           \
        ASSERT_TEXT(error_kind_name((stub)->err.kind), error_kind_name(expected_kind));            \
        ASSERT_CONTAINS((stub)->err.text, part);                                                   \
    } while (0)
