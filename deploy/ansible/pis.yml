# Enrols a shelf of Raspberry Pis, and installs the agent on each. Run it on the testbed's machine, from a git clone:
#
#   ansible-playbook -i deploy/ansible/inventory.ini deploy/ansible/pis.yml -e testbed=/path/to/testbed
#
# A second run changes only the Pis whose `enroll` options, or whose commit of Lowtide, have changed.
- name: Enrol and install the agents
  hosts: pis
  gather_facts: false
  vars:
    lowtide: lowtide
    join_file: "{{ testbed }}/private/joins/{{ inventory_hostname }}.join"
    archive: "{{ testbed }}/private/lowtide.tar.gz"
    staging: /var/cache/lowtide-install
  tasks:
    - name: Check the testbed's path
      run_once: true
      tags: always
      ansible.builtin.assert:
        that: testbed is defined and testbed is abs
        fail_msg: Name the testbed's folder by its full path, with -e testbed=/path/to/testbed.
        quiet: true

    - name: Enrol the device
      delegate_to: localhost
      tags: enrol
      register: enrolment
      changed_when: "'is up to date' not in enrolment.stdout"
      ansible.builtin.command:
        cmd: "{{ lowtide }} enroll {{ testbed | quote }} {{ inventory_hostname }} --sync --out {{ join_file | quote }} {{ enroll | default('') }}"

    - name: Pack the present commit
      delegate_to: localhost
      run_once: true
      changed_when: false
      ansible.builtin.command:
        argv: [git, -C, "{{ playbook_dir }}/../..", archive, --output, "{{ archive }}", HEAD]

    - name: Install
      become: true
      block:
        - name: Make the staging folder
          ansible.builtin.file:
            path: "{{ staging }}"
            state: directory
            mode: "0700"

        - name: Copy Lowtide and the join file
          ansible.builtin.copy:
            src: "{{ item.from }}"
            dest: "{{ staging }}/{{ item.to }}"
            mode: "0600"
          diff: false
          loop:
            - { from: "{{ archive }}", to: lowtide.tar.gz }
            - { from: "{{ join_file }}", to: device.join }

        # The checksums are written last, so an install that failed is tried again.
        - name: Run the installer, unless these files are installed
          register: installer
          changed_when: installer.stdout != ""
          ansible.builtin.shell:
            chdir: "{{ staging }}"
            cmd: |
              set -eu
              if sha256sum --check --status installed.sha256; then exit 0; fi
              rm -rf source
              mkdir source
              tar --extract --file lowtide.tar.gz --directory source
              sh source/deploy/pi/install.sh device.join
              sha256sum lowtide.tar.gz device.join >installed.sha256
