/*
 * prepare.c - make what a launch needs: a key, two security groups and, for EFA, a placement group.
 *
 *   look -> key and groups -> revoke -> authorize, placement group -> prepared
 *
 * 1. Everything is looked at afresh, and all that can rule the offer out is known before anything
 *    is made. So it may be killed after any request, and run again.
 * 2. The cluster's group says that it has a fabric before there is a placement group, since a
 *    listing looks for those only then.
 * 3. The project's group lets nothing in. Being in it is what a rule from the project tests.
 */
#include <string.h>

#include "providers/clouds/aws/aws.h"

#define NAME_DIGEST_DIGITS 16

static char *digest(const char *text)
{
    char *hex = g_compute_checksum_for_string(G_CHECKSUM_SHA256, text, -1);

    hex[NAME_DIGEST_DIGITS] = '\0';
    return hex;
}

/* The digest tells a-b and c from a and b-c, and upper case from lower, which AWS does not. */
static char *side_name(const struct identity *identity, const char *suffix)
{
    const char *cluster = identity->cluster ? identity->cluster : "";
    g_autofree char *triple = g_strjoin("\n", identity->project, cluster, identity->owner, NULL);
    g_autofree char *hex = digest(triple);

    return g_strdup_printf("gpuprov-%s-%s%s%s%s%s", identity->project, cluster, *cluster ? "-" : "",
                           hex, suffix ? "-" : "", suffix ? suffix : "");
}

/* It borrows from the call. */
static struct identity project_identity(const struct cloud_call *call)
{
    const struct identity *cluster = call->in.identity;

    return (struct identity){ .project = cluster->project,
                              .owner = cluster->owner,
                              .attempt = cluster->attempt,
                              .labels = cluster->labels };
}

static const char *vpc_id(const struct cloud_call *call)
{
    return json_get_string(json_get(call->notes, "subnet"), "vpc");
}

/* Ours of one kind: the cluster's or, with NULL, the project's. The caller frees the array. */
static GPtrArray *sides_owned(const struct cloud_call *call, enum side_kind kind,
                              const char *cluster)
{
    GPtrArray *owned = g_ptr_array_new();

    EACH(struct side, side, call->out.sides)
        if (side->kind == kind && str_equal(side->identity.cluster, cluster) &&
            aws_side_is_ours(call, side))
            g_ptr_array_add(owned, side);
    return owned;
}

/* By suffix, since one that was adopted begins with another owner's digest. */
static struct aws_side *side_find(const struct cloud_call *call, enum side_kind kind,
                                  const char *cluster, const char *suffix)
{
    g_autoptr(GPtrArray) owned = sides_owned(call, kind, cluster);
    struct aws_side *best = NULL;

    EACH(struct aws_side, found, owned) {
        bool fits = suffix ? found->side.name && g_str_has_suffix(found->side.name, suffix)
                           : str_equal(found->vpc, vpc_id(call));

        if (fits && (!best || strcmp(found->side.id, best->side.id) < 0))
            best = found;
    }
    return best;
}

/* Takes the form. */
static void side_ensure(struct cloud_call *call, enum side_kind kind,
                        const struct identity *identity, const char *suffix, GString *form)
{
    g_autofree char *name = side_name(identity, suffix);

    if (side_find(call, kind, identity->cluster, suffix))
        g_string_free(form, true);
    else
        aws_side_make(call, kind, name, identity, kind == SIDE_FIREWALL ? vpc_id(call) : NULL,
                      form);
}

static bool launches(const struct cloud_call *call)
{
    return !call->in.firewall_only;
}

static bool needs_key(const struct cloud_call *call)
{
    return launches(call) && call->in.public_key;
}

/* A reservation decides where its instances stand. */
static bool needs_placement_group(const struct cloud_call *call)
{
    return launches(call) && call->in.identity->fabric && !call->in.offer->reservation;
}

static bool prepare_look(struct cloud_call *call, struct error *err)
{
    const struct offer *offer = call->in.offer;
    const char *project = call->in.identity->project;

    if (needs_key(call) && !g_regex_match_simple("^ssh-(ed25519|rsa) ", call->in.public_key, 0, 0))
        return error_set(err, ERR_INVALID,
                         "EC2 takes only Ed25519 and RSA keys; make one for ssh.key_file with "
                         "`ssh-keygen -t ed25519`");
    aws_subnet_look(call, offer->subnet, offer->zone);
    aws_sides_list(call, SIDE_FIREWALL, project);
    if (needs_key(call))
        aws_sides_list(call, SIDE_KEY, project);
    if (needs_placement_group(call))
        aws_sides_list(call, SIDE_PLACEMENT_GROUP, project);
    if (launches(call) && offer->reservation)
        aws_reservation_look(call, offer->reservation);
    if (launches(call))
        aws_image_look(call);
    return true;
}

static bool prepare_judge(struct cloud_call *call, struct error *err)
{
    json_object *reservation = json_get(call->notes, "reservation");
    const char *state = json_get_string(reservation, "state");
    json_object *prepared = call->out.prepared = json_object_new_object();
    json_object *image;

    if (!launches(call))
        return true;
    if (state && !str_equal(state, "active"))
        return error_set(err, ERR_UNAVAILABLE, "reservation %s is %s, not active",
                         call->in.offer->reservation, state);
    image = aws_image_found(call, err);
    if (!image)
        return false;
    json_set(prepared, "image", json_object_get(image));
    json_set_string(prepared, "subnet", json_get_string(json_get(call->notes, "subnet"), "id"));
    json_set_string(prepared, "placement_group", json_get_string(reservation, "placement_group"));
    json_set_bool(prepared, "capacity_block", json_get_bool(reservation, "block"));
    return true;
}

/* A key pair cannot be changed, so its name tells which key it holds. A comment is no part of it.
 */
static char *key_suffix(const struct cloud_call *call)
{
    g_auto(GStrv) words = g_strsplit_set(call->in.public_key, " \r\n", 3);

    return digest(words[1]);
}

static void key_ensure(struct cloud_call *call)
{
    const char *key = call->in.public_key;
    g_autofree char *material = g_base64_encode((const unsigned char *)key, strlen(key));
    g_autofree char *suffix = key_suffix(call);

    side_ensure(call, SIDE_KEY, call->in.identity, suffix, form_of("PublicKeyMaterial", material));
}

static bool prepare_make(struct cloud_call *call, struct error *err)
{
    const struct identity *identity = call->in.identity;
    struct identity project = project_identity(call);
    struct aws_side *group = side_find(call, SIDE_FIREWALL, identity->cluster, NULL);

    if (needs_key(call))
        key_ensure(call);
    side_ensure(call, SIDE_FIREWALL, &project, NULL,
                form_of("GroupDescription", "Marks the nodes of a gpuprov project"));
    side_ensure(call, SIDE_FIREWALL, identity, NULL,
                form_of("GroupDescription", "The firewall of a gpuprov cluster"));
    if (group && identity->fabric && !group->side.identity.fabric)
        aws_side_tag(call, &group->side, identity);
    return true;
}

/* A cluster whose nodes are in several VPCs has a group in each. */
static void rules_change(struct cloud_call *call, bool add)
{
    g_autoptr(GPtrArray) shared = sides_owned(call, SIDE_FIREWALL, NULL);
    g_autoptr(GPtrArray) groups = sides_owned(call, SIDE_FIREWALL, call->in.identity->cluster);

    EACH(const struct aws_side, group, groups) {
        g_autoptr(GPtrArray) wanted = aws_rules_resolve(call->in.rules, group, shared);

        if (add)
            aws_rules_authorize(call, group->side.id, wanted, group->side.rules);
        else
            aws_rules_revoke(call, group->side.id, group->side.rules, wanted);
    }
}

/* First, since a group has room for only so many rules. */
static bool prepare_revoke(struct cloud_call *call, struct error *err)
{
    g_autoptr(GPtrArray) shared = sides_owned(call, SIDE_FIREWALL, NULL);

    EACH(const struct side, group, shared)
        aws_rules_revoke(call, group->id, group->rules, NULL);
    rules_change(call, false);
    return true;
}

static bool prepare_authorize(struct cloud_call *call, struct error *err)
{
    const struct identity *identity = call->in.identity;
    const struct aws_side *group = side_find(call, SIDE_FIREWALL, identity->cluster, NULL);

    rules_change(call, true);
    /* EFA's traffic is not IP, so the usual rule that lets everything out does not cover it. */
    if (group && identity->fabric && !group->egress_to_self)
        aws_rules_authorize_egress_to_self(call, group->side.id);
    /* A placement group is bound to the zone of its first instance. */
    if (needs_placement_group(call))
        side_ensure(call, SIDE_PLACEMENT_GROUP, identity, call->in.offer->zone,
                    form_of("Strategy", "cluster"));
    return true;
}

static bool side_note(struct cloud_call *call, const char *key, enum side_kind kind,
                      const char *cluster, const char *suffix, struct error *err)
{
    const struct aws_side *found = side_find(call, kind, cluster, suffix);

    if (!found)
        return error_set(err, ERR_TRANSIENT, "a %s that was just made is not listed",
                         side_kind_name(kind));
    json_set_string(call->out.prepared, key,
                    kind == SIDE_FIREWALL ? found->side.id : found->side.name);
    return true;
}

static bool prepare_finish(struct cloud_call *call, struct error *err)
{
    const char *cluster = call->in.identity->cluster;
    g_autofree char *suffix = needs_key(call) ? key_suffix(call) : NULL;
    bool noted =
        side_note(call, "cluster_group", SIDE_FIREWALL, cluster, NULL, err) &&
        side_note(call, "project_group", SIDE_FIREWALL, NULL, NULL, err) &&
        (!suffix || side_note(call, "key", SIDE_KEY, cluster, suffix, err)) &&
        (!needs_placement_group(call) || side_note(call, "placement_group", SIDE_PLACEMENT_GROUP,
                                                   cluster, call->in.offer->zone, err));

    g_ptr_array_set_size(call->out.sides, 0);
    return noted;
}

const cloud_stage aws_prepare[] = {
    prepare_look,      prepare_judge,  prepare_make, prepare_revoke,
    prepare_authorize, prepare_finish, NULL,
};
